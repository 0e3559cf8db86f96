"""An ONNX file, as a program in the IR. Importing a module of this package imports onnx."""
