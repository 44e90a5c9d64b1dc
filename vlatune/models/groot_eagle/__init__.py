"""GR00T N1.5 and N1.6. Their backbone is NVIDIA's Eagle: a SigLIP vision tower, and Qwen3.

They share their action head with N1.7, in models/groot/.
"""
