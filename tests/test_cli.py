import subprocess
import sys

import pytest

from astra_fx.cli import main


def test_help_imports_no_torch():
    script = "import sys; from astra_fx import cli; print(cli.create_parser().format_help(), 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True, check=True)
    assert "prune" in result.stdout
    assert result.stdout.endswith("False\n")
    assert not result.stderr


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "one"])
def test_max_drop_rejects_invalid_numbers(value, capsys):
    with pytest.raises(SystemExit):
        main(["prune", "model", "--out", "out", f"--max-drop={value}"])
    assert "expected a non-negative number of points" in capsys.readouterr().err
