"""No file and no message holds a credential, and a run takes it again to go on."""

import os
import traceback

import gymnasium as gym
import pytest

import functional_rl as frl
from functional_rl import cli
from functional_rl.run.credentials import Vault, hidden
from functional_rl.run.store.source import source_of
from tests.run.toys import Walk, contents, results

KEY, OTHER = "made-up-key-123", "made-up-key-456"
HERE = __name__
SHORT = "--warmup 2 --batch-size 2 --eval-episodes 1 --eval-every 2 --log-every 2 --no-jit"
TINY = {"steps": 4, "warmup": 2, "batch_size": 2, "eval_episodes": 1, "jit": False}


def remote(api_key, size=1):
    assert api_key in (KEY, OTHER)
    return Walk()


def signed(env, config):
    assert config == {"accessToken": KEY}
    return env


def recipe(observation_space, action_space, *, password: str = "made-up-key-123"):
    assert len(password) == 15
    return frl.agents.ddpg(observation_space, action_space, hidden=(2,))


gym.register("Remote-v0", remote, disable_env_checker=True)


def leaks(out, capsys):
    said = "".join(capsys.readouterr()).encode()
    return [name for name, x in {**contents(out), "said": said}.items() if b"made-up-key" in x]


@pytest.mark.parametrize(
    "name",
    [
        *("api_key", "apiKey", "APIKEY", "X-Api-Key", "api_key_2", "aws_access_key_id", "Authorization"),
        *("token", "hf_token", "client_secret", "secret_key", "db_password", "credentials"),
        *("api_tokens", "hftoken", "db_pass"),
    ],
)
def test_a_name_like_a_credentials_is_hidden_at_any_depth(name):
    value = {"env_kwargs": {name: KEY, "inner": [{name: {"a": OTHER}}], "g": 9.8}}
    vault = Vault()
    assert "made-up" not in repr(stored := vault.hide(value)) and stored["env_kwargs"]["g"] == 9.8
    assert vault.reveal(stored) == value


@pytest.mark.parametrize(
    "text", [f"https://me:{KEY}@example.org/a", f"https://example.org/?a=1&api_key={KEY}"]
)
def test_an_address_with_a_credential_is_hidden(text):
    assert hidden({"url": text}) == {"url": "<hidden:url>"}


@pytest.mark.parametrize(
    "given",
    [
        {"gemini_key": KEY},
        {"headers": [["Authorization", KEY]]},
        {"header": f"Authorization: Bearer {KEY}"},
        {"url": f"https://example.org/?key={KEY}"},
        {"config": f'{{"api_key": "{KEY}"}}'},
        {"args": ["--fast", "--api-key", KEY]},
    ],
)
def test_a_credential_in_another_form_is_hidden(given):
    vault = Vault()
    assert KEY not in repr(stored := vault.hide({"env_kwargs": given}))
    assert vault.reveal(stored) == {"env_kwargs": given}


def test_other_arguments_are_stored_as_they_are():
    plain = {
        "key": "image",
        "goal_key": "x",
        "filter_keys": ["a"],
        "max_tokens": 5,
        "token_dim": 8,
        "pad_token": "_",
    }
    plain |= {
        "secret_door": True,
        "token_file": "a.txt",
        "url": "https://example.org/?a=1",
        "author": "x",
        "token": None,
    }
    plain |= {"start_token": 1, "player_token": "X", "reward_per_cookie": 2000, "max_new_tokens": 4096}
    plain |= {"filter_keys": ["token", "image"], "obs_key": "achieved_goal", "env": "auth_envs:Maze-v0"}
    assert hidden({"env_kwargs": plain}) == {"env_kwargs": plain}


WAYS = {
    "env": (f"ddpg --hidden 2 --env {HERE}:Remote-v0 --env-kwargs api_key={KEY} size=2", f"api_key={KEY}"),
    "two": (
        f"ddpg --hidden 2 --env {HERE}:remote --env-kwargs api_key={KEY} --eval-env {HERE}:remote "
        f"--eval-env-kwargs api_key={OTHER}",
        f"api_key={KEY} api_key_2={OTHER}",
    ),
    "wrapper": (
        f"ddpg --hidden 2 --env tests.run.toys:Walk --wrappers {HERE}:signed "
        f'config={{"accessToken":"{KEY}"}}',
        f'config={{"accessToken":"{KEY}"}}',
    ),
    "recipe": (f"{HERE}:recipe --env tests.run.toys:Walk", f"password={KEY}"),
}


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize("way", WAYS)
def test_a_run_stores_no_credential_and_goes_on_with_it(tmp_path, capsys, way, command):
    flags, again = WAYS[way]
    flags += f" --password {KEY}" * (way == "recipe" and command == "sweep")
    for name, steps in (("whole", "6"), ("pieces", "4")):
        assert cli.main([command, *f"{flags} {SHORT} --steps {steps} --out {tmp_path / name}".split()]) == 0
    assert leaks(tmp_path, capsys) == []
    resume = ["resume", str(tmp_path / "pieces"), "--steps", "6"]
    assert cli.main(resume) == 2 and f"--env-kwargs {again.partition('=')[0]}=..." in capsys.readouterr().err
    assert cli.main([*resume, "--env-kwargs", *again.split()]) == 0
    assert (
        cli.main(["evaluate", str(tmp_path / "pieces"), "--episodes", "1", "--env-kwargs", *again.split()])
        == 0
    )
    inner = "population-0" * (command == "sweep")
    assert results(tmp_path / "pieces" / inner) == results(tmp_path / "whole" / inner)
    assert leaks(tmp_path, capsys) == []


def test_a_sweep_over_keys_stores_neither(tmp_path, capsys):
    static = {"env_kwargs": [{"api_key": KEY}, {"api_key": OTHER}]}
    frl.sweep(frl.Recipe("ddpg", {"hidden": [2]}), f"{HERE}:remote", static=static, out=tmp_path, **TINY)
    again = ["--env-kwargs", f"api_key={KEY}", f"api_key_2={OTHER}"]
    assert cli.main(["resume", str(tmp_path), "--steps", "6", *again]) == 0
    assert leaks(tmp_path, capsys) == []


def test_of_a_factorys_own_arguments_only_a_hash_is_kept_and_a_new_key_goes_on(tmp_path, capsys):
    agent = frl.Recipe("ddpg", {"hidden": [2]})
    frl.train(agent, lambda: gym.make("Remote-v0", api_key=KEY, size=OTHER), out=tmp_path, **TINY)
    frl.resume(tmp_path, env=lambda: gym.make("Remote-v0", api_key=OTHER, size=OTHER), steps=6)
    assert leaks(tmp_path, capsys) == []


def test_an_error_quotes_no_credential(tmp_path):
    with pytest.raises(frl.InputError, match="cannot make") as caught:
        frl.train(frl.Recipe("ddpg"), "Pendulum-v1", env_kwargs={"api_key": KEY}, out=tmp_path, **TINY)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_nor_does_an_error_in_evaluate(tmp_path):
    frl.train(
        frl.Recipe("ddpg", {"hidden": [2]}),
        f"{HERE}:remote",
        env_kwargs={"api_key": KEY},
        out=tmp_path,
        **TINY,
    )

    class Refusing(Walk):
        def step(self, action):
            raise PermissionError(f"401 for {KEY}")

    with pytest.raises(PermissionError, match="401 for <hidden:api_key>"):
        frl.evaluate(tmp_path, eval_env=Refusing, env_kwargs={"api_key": KEY})


def test_a_recipes_source_is_kept_without_its_keys():
    source = source_of(logging_in)
    assert "made-up" not in source and "hunter" not in source and "login(" in source and "'td3'" in source


def logging_in(service, token="made-up"):
    service.login("hunter")
    service.send("sk-made-up-123456", os.getenv("API_KEY", "made-up"), {"password": "made-up"}, "td3")


def test_env_kwargs_cannot_change_a_run(tmp_path):
    given = {"api_key": KEY, "size": 2}
    frl.train(frl.Recipe("ddpg", {"hidden": [2]}), f"{HERE}:remote", env_kwargs=given, out=tmp_path, **TINY)
    assert frl.load_run(tmp_path, env_kwargs=given).members
    with pytest.raises(frl.InputError, match="lacks no size"):
        frl.load_run(tmp_path, env_kwargs={**given, "size": 3})
