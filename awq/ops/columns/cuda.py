"""Moving columns on a GPU: one kernel of torch's each, which a graph can hold."""

from awq.ops.columns.reference import join_columns, reorder_columns

__all__ = ["join_columns", "reorder_columns"]
