# Microsoft's SQL Server, for the tests in tests/it/sqlserver. Starting it accepts Microsoft's licence terms.
services:
  sqlserver:
    image: mcr.microsoft.com/mssql/server:2022-latest
    environment:
      ACCEPT_EULA: "Y"
      MSSQL_PID: Developer
      MSSQL_SA_PASSWORD: Standin-1
      # The capture job is an Agent job.
      MSSQL_AGENT_ENABLED: "true"
    ports:
      - "127.0.0.1:1433:1433"
    healthcheck:
      # CDC can't be enabled while Agent is still starting.
      test:
        - CMD
        - /opt/mssql-tools18/bin/sqlcmd
        - -Usa
        - -PStandin-1
        - -C
        - -b
        - -Q
        - IF NOT EXISTS (SELECT 1 FROM sys.dm_exec_sessions WHERE program_name = 'SQLAgent - Generic Refresher') THROW 50000, 'starting', 1
      interval: 5s
      retries: 40
