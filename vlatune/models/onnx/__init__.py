"""Write networks as ONNX graphs, and run the folders that `vlatune export` writes."""
