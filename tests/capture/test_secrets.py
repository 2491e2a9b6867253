"""Passwords and tokens stay out of a recording."""

import shlex
import sys

import pytest

from opscope.common.secrets import mask_command, mask_text


@pytest.mark.parametrize(
    "template",
    [
        "train.py --hf-token={} --lr 3",
        "train.py --api-key {} --lr 3",
        "train.py --hub_token {} --wandbApiKey {} -password {}",
        "train.py token={} +db.password={} AWS_SECRET_ACCESS_KEY={} PGPASSWORD={}",
        "train.py --data https://{}@example.invalid/a --db=postgres://{}@example.invalid:5432/b",
        "train.py 'https://example.invalid/a?key={}&n=1&X-Amz-Signature={}'",
        """train.py --config '{{"access_token": "{}", "lr": 3}}'""",
        "train.py --header 'Authorization: Bearer {}'",
        "-c 'login(token=\"{}\")'",
    ],
)
def test_secrets_are_masked_in_commands_and_in_text_that_quotes_them(template):
    secret, masked = (shlex.split(template.format(*[value] * 4)) for value in ("me:s3cr3t", "***"))
    assert mask_command(secret) == masked
    assert mask_text(" ".join(secret)) == " ".join(masked)
    assert mask_text(f"Command {secret} failed") == f"Command {masked} failed"


@pytest.mark.parametrize(
    "line",
    [
        "train.py --max-tokens 5 --tokenizer gpt2 --max_new_tokens=7 --token-budget 9",
        "train.py --pad-token x --eos_token=y --sort-key length --author me --monkey 1",
        "train.py --use-auth-token --lr 3 --password-file a.txt token b --use-auth-token",
        "train.py https://example.invalid:80/a@b git@example.invalid:a/b",
        "Missing key: weight. Tried to allocate 2.00 GiB in the backward_pass: 3",
    ],
)
def test_other_values_are_kept(line):
    assert mask_command(line.split()) == line.split()
    assert mask_text(line) == line


def test_a_recording_holds_no_secret(record, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--api-key", "s3cr3t given"])
    monkeypatch.setenv("HUB_TOKEN", "s3cr3t-inherited")
    message = f"401 for s3cr3t given, s3cr3t-inherited; {'.' * 1950} ftp://me:s3cr3t{'x' * 99}@host"
    with pytest.raises(OSError, match="s3cr3t given"), record() as run:
        raise OSError(message)
    stored = b"".join(file.read_bytes() for file in run.path.rglob("*") if file.is_file())
    assert b"401 for ***, ***;" in stored and b"--api-key" in stored
    assert b"s3cr3t" not in stored
