"""Drives the SQL Server stand-in with pymssql, a client that shares no code with it.

Usage: python pymssql_story.py PATH_TO_SQLSERVER_STANDIN
"""

import subprocess
import sys

import pymssql


def tell_story(port: str) -> None:
    """Two inserts, an update and a delete must leave five change rows and one current row."""
    with pymssql.connect("127.0.0.1", "sa", "Standin-1", port=port, encryption="require", autocommit=True) as server:
        cursor = server.cursor()
        cursor.execute("CREATE DATABASE Shop")
        cursor.execute("USE Shop")
        cursor.execute("CREATE TABLE dbo.Users (id int PRIMARY KEY, name nvarchar(30))")
        cursor.execute("EXEC sys.sp_cdc_enable_db")
        cursor.execute("EXEC sys.sp_cdc_enable_table @source_schema = 'dbo', @source_name = 'Users', @role_name = NULL")
        cursor.execute("INSERT INTO dbo.Users VALUES (%s, %s)", (1, "Zoë"))
        cursor.execute("INSERT INTO dbo.Users VALUES (%s, %s)", (2, "Li"))
        cursor.execute("UPDATE dbo.Users SET name = %s WHERE id = 2", ("李",))
        cursor.execute("DELETE FROM dbo.Users WHERE id = 1")
        cursor.execute(
            """SELECT __$operation, id, name FROM cdc.fn_cdc_get_all_changes_dbo_Users(
                   sys.fn_cdc_get_min_lsn('dbo_Users'), sys.fn_cdc_get_max_lsn(), N'all update old')
               ORDER BY __$start_lsn, __$seqval, __$operation"""
        )
        changes = cursor.fetchall()
        assert changes == [(2, 1, "Zoë"), (2, 2, "Li"), (3, 2, "Li"), (4, 2, "李"), (1, 1, "Zoë")], changes
        cursor.execute("SELECT * FROM dbo.Users")
        current = cursor.fetchall()
        assert current == [(2, "李")], current


def main() -> None:
    with subprocess.Popen([sys.argv[1], "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True) as standin:
        try:
            assert standin.stdout is not None
            tell_story(port=standin.stdout.readline().strip().rpartition(":")[2])
        finally:
            standin.terminate()


if __name__ == "__main__":
    main()
