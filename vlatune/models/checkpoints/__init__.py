"""Reading a checkpoint of any model family: its folder, JSON files, tensors and model card."""
