"""What a download keeps safe, and what it says: the token, refusals, and names that a server sends."""

import json

import pytest
from conftest import snapshot
from hub_setup import NAME, TOKEN
from mock_hub import Reply

pytest_plugins = ["hub_setup"]


@pytest.mark.parametrize("place", ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME"])
def test_the_token_goes_to_the_hub_alone(run, hub, tmp_path, place):
    hub.token = TOKEN
    file = tmp_path / "home" / ("token" if place == "HF_HOME" else "elsewhere")
    file.parent.mkdir()
    file.write_text(TOKEN + "\n")
    settings = {place: {"HF_TOKEN": TOKEN, "HF_TOKEN_PATH": str(file), "HF_HOME": str(file.parent)}[place]}
    assert "sent no token" in run(status=2, HF_HUB_DISABLE_IMPLICIT_TOKEN="1", **settings)
    assert not any("Authorization" in request.headers for request in hub.requests)
    hub.requests.clear()
    assert TOKEN not in run("train job.toml", **settings)
    assert {(r.server, "Authorization" in r.headers) for r in hub.requests} == {("hub", True), ("cdn", False)}
    assert [path for path, body in snapshot(tmp_path).items() if TOKEN.encode() in body] == [file]


def test_a_refusal_says_what_to_do_and_shows_no_secret(run, hub, cache):
    hub.token = "another"
    assert f"is gated: ask for access at {hub.url}/{NAME}, and then set HF_TOKEN" in run(status=2)
    messages = [run(status=2, HF_TOKEN=TOKEN), run(status=2, HF_TOKEN=f"{TOKEN}\nHost: x")]
    assert "braid sent the token in HF_TOKEN" in messages[0]
    messages.append(run(status=2, HF_ENDPOINT=hub.url.replace("//", f"//user:{TOKEN}@")))
    messages.append(run(status=2, http_proxy=f"http://user:{TOKEN}@127.0.0.1:1"))
    hub.tamper = lambda request, reply: Reply(401, {"X-Error-Message": f"Invalid credentials {TOKEN}"})
    messages.append(run(status=2, HF_TOKEN=TOKEN))
    assert "rejects the token in HF_TOKEN" in messages[-1]
    assert not any(TOKEN in message for message in messages)


def test_a_mistyped_path_is_called_one(run, hub, cache):
    assert "no such model" in run("generate runs/mine", status=2)
    hub.requests.clear()
    assert "HF_HUB_OFFLINE forbids" in run(status=2, HF_HUB_OFFLINE="true")
    for command in (
        "generate ./mine",
        "generate a/b/c",
        "train job.toml --model.flavour debug --data.tokenizer t.json",
    ):
        assert "Hugging Face cache" not in run(command, status=2)
    assert hub.requests == []
    assert "must be a URL" in run(status=2, HF_ENDPOINT="file:///")
    hub.close()
    assert "there is no folder 'runs/mine'" in run("generate runs/mine", status=2)
    assert not cache.exists()


@pytest.mark.parametrize("field", ["listed name", "index", "commit", "etag", "redirect"])
def test_nothing_from_the_server_leaves_the_cache(run, hub, files, sharded, cache, tmp_path, field):
    escape = "../../../../../escaped"
    if field == "listed name":
        names = [f"{escape}.tiktoken", f"{tmp_path}/escaped.tiktoken", f"additional_chat_templates/../{escape}.jinja"]
        hub.publish(files | dict.fromkeys(names, b"x"))
    elif field == "index":
        index = json.dumps({"weight_map": {"lm_head.weight": f"{escape}.safetensors"}}).encode()
        hub.publish(sharded | {"model.safetensors.index.json": index, f"{escape}.safetensors": b"x"})
    else:
        hub.api = set()
        header, value = {
            "commit": ("X-Repo-Commit", escape[3:]),
            "etag": ("X-Linked-Etag", escape[3:]),
            "redirect": ("Location", f"file://{tmp_path}/text"),
        }[field]
        hub.tamper = lambda request, reply: reply.headers.update({header: value})
    message = run(status=0 if field == "listed name" else 2)
    assert {
        "index": "not a file in",
        "commit": "no valid commit",
        "etag": "no valid ETag",
        "redirect": "neither http",
    }.get(field, "") in message
    assert list(tmp_path.rglob("escaped*")) == []
