"""pnnx's graph format, written from the IR so that layers keep their classes and paths."""

from unjit.converter.targets.pnnx.target import pnnx_target

TARGET = pnnx_target()
