"""The formats of packed weights. Each has a decoder in shaders/formats."""

from gpuops.nn._formats.format import Format
from gpuops.nn._formats.int4 import Int4Format
from gpuops.nn._formats.int8 import Int8Format
from gpuops.nn._formats.planes import PLANE_FORMATS

FORMATS: dict[str, Format] = {"int4": Int4Format(), "int8": Int8Format(), **PLANE_FORMATS}
