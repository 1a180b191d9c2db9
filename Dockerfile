FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin tidewell

FROM debian:bookworm-slim
# The certificates are for object stores, and curl is for health checks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 tidewell \
    && install --directory --owner tidewell /data
COPY --from=build /src/target/release/tidewell /usr/local/bin/
USER 10001
WORKDIR /data
ENTRYPOINT ["tidewell"]
