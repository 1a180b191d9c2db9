# Three nodes that follow the demo's files, with the input and the lake in a volume that they share.
#
#   export TIDEWELL_CLUSTER_SECRET=$(openssl rand -hex 32)
#   docker compose up --build --wait
#   docker compose exec node0 tidewell status pipeline.toml

x-node: &node
  image: tidewell
  pull_policy: never
  depends_on:
    demo:
      condition: service_completed_successfully
  environment:
    TIDEWELL_CLUSTER_SECRET: ${TIDEWELL_CLUSTER_SECRET:?set it to a long random string}
  entrypoint: [tidewell, run, pipeline.toml, --cluster, "node0:7000,node1:7000,node2:7000", --metrics, "0.0.0.0:9464"]
  volumes: ["data:/data"]
  restart: unless-stopped
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9464/health"]
    interval: 5s

services:
  demo:
    build: .
    image: tidewell
    entrypoint: [sh, -c, "test -e pipeline.toml || tidewell demo ."]
    volumes: ["data:/data"]
  node0:
    <<: *node
    command: [--process, "0"]
    ports: ["127.0.0.1:9464:9464"]
  node1:
    <<: *node
    command: [--process, "1"]
  node2:
    <<: *node
    command: [--process, "2"]

volumes:
  data:
