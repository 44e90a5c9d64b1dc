"""The LIBERO benchmark of language-conditioned manipulation tasks, simulated in MuJoCo.

setup.py runs once in the main process. env.py and scene.py run in each worker.
"""
