"""Pre- and postprocessing steps that model families share: images, text, normalization, actions.

An export stores the constructor arguments of these classes by name, and checkpoint hashes are made
from their `__str__`. Changing either breaks what users have stored.
"""
