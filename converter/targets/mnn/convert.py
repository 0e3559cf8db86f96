"""Run MNN's native converter on an ONNX file, as a child process.

The package's `mnnconvert` command and its `MNN.tools` upload usage data, so neither is touched.
"""

import sys

import _tools

if __name__ == "__main__":
    _tools.mnnconvert(["mnnconvert", "-f", "ONNX", *sys.argv[1:]])
