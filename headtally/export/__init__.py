"""PyTorch to ONNX, with exact pools and a parity check, and the import of other networks."""

from headtally.export.importing.importer import import_model
from headtally.export.modules import export_module

__all__ = ["export_module", "import_model"]
