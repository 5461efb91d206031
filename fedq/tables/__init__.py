"""Tables as people save them."""

from fedq.tables.files import read_table
from fedq.tables.table import Table, name_key

__all__ = ["Table", "name_key", "read_table"]
