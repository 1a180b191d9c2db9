name: SQL Server

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: docker compose -f testkit/sqlserver.compose.yaml up --wait
      # Databases that enable CDC at the same moment can deadlock in msdb.
      - run: cargo test --locked --test it sqlserver:: -- --test-threads 1
        env:
          TIDEWELL_TEST_SQLSERVER: Server=127.0.0.1,1433;User Id=sa;Password=Standin-1;TrustServerCertificate=true
      - if: failure()
        run: docker compose -f testkit/sqlserver.compose.yaml logs
