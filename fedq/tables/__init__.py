"""Tables as people save them."""

from fedq.names import name_key
from fedq.tables.files import read_table
from fedq.tables.table import Table

__all__ = ["Table", "name_key", "read_table"]
