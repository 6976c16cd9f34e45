"""The adapters' libraries are large, and optional."""

from tests.helpers import run_script


def test_the_package_imports_none_of_their_libraries():
    script = "import sys; from tensorbroker import *; print(*sys.modules)"
    assert not {"torch", "tensordict", "torchrl", "stable_baselines3"} & set(run_script(script).stdout.split())


def test_the_torchrl_adapter_names_its_extra():
    script = """
        import sys
        sys.modules["tensordict"] = None  # as if it were not installed
        try:
            import tensorbroker.torchrl
        except ImportError as error:
            print(error)
    """
    assert "pip install 'tensorbroker[torchrl]'" in run_script(script).stdout
