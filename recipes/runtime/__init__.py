"""ONNX graphs, and the sessions that run them."""

from recipes.runtime.export import Export, Exporter, export_onnx
from recipes.runtime.session import count_operators, open_session

__all__ = ["Export", "Exporter", "count_operators", "export_onnx", "open_session"]
