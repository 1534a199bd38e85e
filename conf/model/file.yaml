# Needs model.path: a .pt2 or .onnx file.
source: file
