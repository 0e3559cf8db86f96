"""ncnn: a text file of layers, and a file of their weights."""

from pathlib import Path

from unjit.converter.targets.interface import Target
from unjit.converter.targets.ncnn.app import LINES
from unjit.converter.targets.ncnn.writer import walk, write
from unjit.converter.targets.running.runtime import ChildRuntime

TARGET = Target(write, ChildRuntime("ncnn", "ncnn", Path(__file__).with_name("start.py"), "run_ncnn.py"), LINES, walk)
