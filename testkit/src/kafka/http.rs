//! Stands in for a schema registry, or for an issuer of tokens.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::{PASSWORD, USER};

pub struct HttpServer {
    pub url: String,
}

impl HttpServer {
    /// `answer` gives the status and the body for a path. It is asked only if the request has the right login.
    pub fn start(answer: impl Fn(&str) -> (u16, Value) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = serve(&client, &answer)));
        Self { url }
    }
}

fn serve(mut client: &TcpStream, answer: impl Fn(&str) -> (u16, Value)) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader.read_exact(&mut vec![0; length.unwrap_or(0)])?;
    let login = format!("authorization: Basic {}", BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")));
    let (status, body) =
        if head.contains(&login) { answer(head[0].split(' ').nth(1).unwrap()) } else { (401, Value::Null) };
    let body = body.to_string();
    write!(client, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}
