"""The formats of packed weights. Each has a decoder of the same name in shaders/formats."""

from gpuops.nn._formats.format import Format
from gpuops.nn._formats.int4 import Int4Format
from gpuops.nn._formats.int8 import Int8Format

FORMATS: dict[str, Format] = {"int4": Int4Format(), "int8": Int8Format()}
