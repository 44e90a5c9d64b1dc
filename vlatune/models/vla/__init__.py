"""What all VLAs share: the backend, the processor and network interfaces, and GPU speed-ups."""
