"""An export is made to be handed on, so it takes no private file along unasked."""

import stat
from pathlib import Path

import pytest

from evalkit.errors import UsageError
from evalkit.shipping import exporting
from evalkit.shipping.privacy import refuse_private

KERNEL = """
from pathlib import Path
import torch
SETTINGS = Path(__file__).with_name(".env").read_text()
def silu(x):
    return x * torch.sigmoid(x)
"""


def write(name, text, mode=0o644):
    (path := Path(name).absolute()).parent.mkdir(0o755, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def test_a_private_file_ships_only_by_name_and_keeps_its_mode(cli, small_model, monkeypatch):
    monkeypatch.setattr(exporting, "_load_in_new_process", lambda *_: None)
    write("k.py", KERNEL)
    write(".env", "BLOCK=64\nWANDB_API_KEY=made-up-0123456789\n", 0o600)
    words = ["export", "custom", small_model[1], "variant.custom.kernel=k.py:silu"]
    words += ["variant.custom.replaces=silu", "--output=out/shipped"]
    said = " ".join(cli(*words, code=2).err.split())
    assert ".env is hidden" in said and "--allow-files .env" in said and "made-up" not in said
    assert not list(Path("out").iterdir())
    said = cli(*words, "--allow-files", ".env").out
    assert "  mine/.env\n  mine/k.py\n" in said
    assert stat.S_IMODE(Path("out/shipped/mine/.env").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("name", "text", "mode", "reason"),
    [
        (".aws/config", "region = x", 0o644, "is hidden"),
        ("tiles.json", "{}", 0o640, "not readable by others"),
        ("credentials.json", "{}", 0o644, "named like a secret"),
        ("prod.env", "A=1", 0o644, "named like a secret"),
        ("id_rsa", "", 0o644, "named like a secret"),
        ("id_rsa_work", "", 0o644, "named like a secret"),
        ("env.local", "A=1", 0o644, "named like a secret"),
        ("hosts.cfg", "machine x login me password made-up", 0o644, "hold a secret"),
        ("settings.yaml", 'password: "two made-up words"', 0o644, "hold a secret"),
        ("settings.xml", "<password>made-up</password>", 0o644, "hold a secret"),
        ("helper.py", f'USER = "AKIA{"X" * 16}"', 0o644, "hold a secret"),
        ("settings.yaml", "block: 64\napi_key: made-up-123\n", 0o644, "hold a secret"),
        ("settings.json", '{"dbPassword": "made-up"}', 0o644, "hold a secret"),
        ("helper.py", 'os.environ["HF_TOKEN"] = "made-up-123"', 0o644, "hold a secret"),
        ("notes.txt", "postgres://me:made-up@localhost/db", 0o644, "hold a secret"),
        ("notes.txt", "-----BEGIN OPENSSH PRIVATE KEY-----", 0o644, "hold a secret"),
    ],
)
def test_each_kind_of_private_file_is_refused_until_it_is_named(name, text, mode, reason):
    files = [write(name, text, mode)]
    with pytest.raises(UsageError, match=reason):
        refuse_private(files, Path.cwd(), ["another"])
    refuse_private(files, Path.cwd(), [name])


def test_a_link_or_a_closed_folder_hides_nothing():
    Path("tiles.txt").symlink_to(write(".hidden", "1"))
    closed = write("closed/tiles.txt", "1")
    closed.parent.chmod(0o700)
    with pytest.raises(UsageError, match=r"tiles.txt is hidden; closed/tiles.txt is not readable"):
        refuse_private([Path("tiles.txt").absolute(), closed], Path.cwd(), [])


def test_ordinary_code_in_a_hidden_project_folder_is_not_taken_for_a_secret():
    code = 'key = self.k_proj(hidden)\ntoken = "<extra_id_0>"\napi_key = os.environ["API_KEY"]\n'
    files = [write(".work/k.py", code), write(".work/tiles.json", '{"key": "128x256x512"}')]
    refuse_private(files, Path(".work").absolute(), [])
