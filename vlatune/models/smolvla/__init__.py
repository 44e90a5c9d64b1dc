"""SmolVLA, as lerobot saves it: a small vision-language model and a flow-matching action expert."""
