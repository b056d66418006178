"""Column types under which PostgreSQL behaves as SQLite does."""

from sqlalchemy import BigInteger, Dialect, Integer, Text, TypeDecorator


class _WithNul(TypeDecorator[str]):
    """PostgreSQL's text cannot hold NUL. This spelling of it keeps the order."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\1", "\1\2").replace("\0", "\1\1")

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\1\1", "\0").replace("\1\2", "\1")


String = Text().with_variant(_WithNul(collation="C"), "postgresql")  # any text, in the order of its bytes
Number = Integer().with_variant(BigInteger(), "postgresql")  # 64 bits
