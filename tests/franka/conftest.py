import pytest

pytest.importorskip("franky_sim", reason="needs the franka extra, which is for Linux")
