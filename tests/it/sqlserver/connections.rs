//! TLS, logins, redirects, named instances and reconnects.

use tidewell_testkit::sqlserver::ACCESS_TOKEN;

use super::*;

/// Connects in this way, and returns what `check` prints.
#[track_caller]
fn check(shop: &mut Shop, code: i32, connection: &str, settings: &str) -> String {
    shop.connection = format!("{connection};Database={}", shop.database);
    shop.configure(&format!("mode = \"full\"\n{settings}"), &["orders"]);
    shop.ends_with(code, "check")
}

#[test]
fn the_certificate_is_verified_by_default() {
    let mut shop = Shop::on_standin(ORDERS);
    let standin = shop.standin.as_ref().unwrap();
    shop.project.write("server.pem", standin.certificate_pem());
    let untrusting = standin.connection_string().replace(";TrustServerCertificate=true", "");
    assert_says(&check(&mut shop, 1, &untrusting, ""), &["certificate", "TrustServerCertificateCA"]);
    let trusting = format!("{untrusting};TrustServerCertificateCA=server.pem");
    check(&mut shop, 0, &trusting, "");
    std::fs::create_dir(shop.project.path("é")).unwrap();
    for name in ["server.pem", "pipeline.toml"] {
        std::fs::copy(shop.project.path(name), shop.project.path("é").join(name)).unwrap();
    }
    let config = shop.project.path("é/pipeline.toml");
    Project::empty().tidewell(&["check", config.to_str().unwrap()]).ok();
    check(&mut shop, 0, &format!("{trusting};Encrypt=strict"), "");
    check(&mut shop, 1, &format!("{trusting};HostNameInCertificate=elsewhere"), "");
    assert_says(&check(&mut shop, 2, &format!("{trusting};TrustServerCertificate=true"), ""), &["line 6", "only one"]);
}

#[test]
fn logins_by_password_and_by_token() {
    let mut shop = Shop::on_standin(ORDERS);
    let right = shop.standin.as_ref().unwrap().connection_string();
    let printed = check(&mut shop, 1, &right.replace(PASSWORD, "Wrong-1"), "");
    assert!(printed.contains("Login failed") && !printed.contains("Wrong-1"), "{printed}");
    let anonymous = right.replace(&format!("User Id=sa;Password={PASSWORD};"), "");
    check(&mut shop, 0, &anonymous, &format!("access_token = \"{ACCESS_TOKEN}\""));
    check(&mut shop, 0, &anonymous, &format!("access_token_command = [\"echo\", \"{ACCESS_TOKEN}\"]"));
    assert!(!check(&mut shop, 1, &anonymous, "access_token = \"expired\"").contains("expired"));
    assert_says(&check(&mut shop, 1, &anonymous, "access_token_command = [\"false\"]"), &["access_token_command"]);
}

#[test]
fn a_redirect_is_followed() {
    let (mut shop, gateway) = (Shop::on_standin(ORDERS), StandIn::listen("127.0.0.1:0").unwrap());
    gateway.redirect_to(shop.standin.as_ref().unwrap().address());
    assert_says(&check(&mut shop, 0, &gateway.connection_string(), ""), &["dbo.orders"]);
}

/// The browser's port is fixed, so each run takes a loopback address of its own, which only Linux offers.
#[test]
#[cfg(target_os = "linux")]
fn a_named_instance_is_found_by_the_browser_unless_it_has_a_port() {
    let standin = StandIn::listen(&format!("127.77.{}.{}:0", fastrand::u8(..), fastrand::u8(1..255))).unwrap();
    standin.announce_as("SHOP").unwrap();
    let (direct, port) = (standin.connection_string(), format!(",{}", standin.address().port()));
    let mut shop = Shop::create(&direct, Some(standin), ORDERS);
    check(&mut shop, 0, &direct.replace(&port, "\\SHOP"), "");
    check(&mut shop, 0, &direct.replace(&port, &format!("\\OTHER{port}")), "");
}

#[test]
fn a_running_pipeline_reconnects_and_stores_no_secret() {
    let mut shop = Shop::on_standin(&format!("{ORDERS} INSERT INTO orders VALUES (1, 'a')")).capturing(&["orders"]);
    shop.configure("every = \"10ms\"", &["orders"]);
    let _running = shop.start();
    shop.wait_for_rows("orders", 1);
    shop.sql.run("EXEC standin.disconnect; INSERT INTO orders VALUES (2, 'b')");
    shop.wait_for_rows("orders", 2);
    for record in std::fs::read_dir(shop.project.path("lake/_commits")).unwrap() {
        assert!(!std::fs::read_to_string(record.unwrap().path()).unwrap_or_default().contains(PASSWORD));
    }
}
