"""The official client, against the real server process."""

import concurrent.futures
import json
import pathlib
import re
import shutil
import socket

import jsonschema
import openai
import pytest
from meshloop.trainer.serving import gate
from serve_support import save_tokenizer, serving
from support import Tiny, finish, run
from text_support import hub_tokenizer

import meshloop

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.

SMALL = "--model=Tiny", "--fdl.decode_slots=4", "--fdl.decode_context=2048", "--fdl.num_pages=200"
HELLO = [{"role": "user", "content": "Héllo"}]
ENDLESS = {"prompt": "x", "max_tokens": 2000, "ignore_eos": True}
CHAIN = {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}}
SCHEMAS = [
    {"enum": ["yes", "né", 3]},
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 99}, "maxItems": 3},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 5}, "ok": {"type": "boolean"}},
        "required": ["name", "ok"],
        "additionalProperties": False,
    },
    {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/n"}], "$defs": {"n": {"const": [1.5]}}},
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    tokenizer = save_tokenizer(hub_tokenizer(), tmp_path_factory.mktemp("tokenizer"))
    folder = tmp_path_factory.mktemp("job")
    meshloop.train_and_evaluate(Tiny(tokenizer=tokenizer, init_std=0.3, num_train_steps=2), folder)
    return folder


@pytest.fixture(scope="module")
def server(job):
    with serving(*SMALL, f"--job_log_dir={job}", "--runtime.max_queue=64") as running:
        yield running
        log = running.stop()
    assert "Héllo" not in log and "Traceback" not in log


@pytest.fixture(scope="module")
def predictor(job):
    return meshloop.Predictor(Tiny, job, decode_slots=4, decode_context=2048, num_pages=200)


def test_completions_equal_the_librarys_streamed_or_not(server, predictor):
    assert server.http.get("/health").status_code == 200
    [model] = server.client.models.list()
    call = {"model": model.id, "prompt": ["Héllo", "The"], "max_tokens": 9, "n": 2, "seed": 5}
    call |= {"echo": True, "logprobs": 2}
    whole = server.client.completions.create(**call)
    settings = {"temperature": 1, "max_new_tokens": 9, "num_samples": 2, "seed": 5}
    expected = [
        s
        for row in predictor.generate(
            call["prompt"], logprobs=True, prompt_logprobs=True, **settings
        )
        for s in row["samples"]
    ]
    for choice, sample in zip(whole.choices, expected, strict=True):
        assert choice.text == call["prompt"][choice.index // 2] + sample["text"]
        scores = choice.logprobs
        assert scores.token_logprobs == pytest.approx(
            sample["prompt_logprobs"] + sample["logprobs"], abs=1e-4
        )
        assert scores.top_logprobs[0] is None
        for token, logprob, top in list(
            zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
        )[1:]:
            assert top[token] == logprob and len(top) in (2, 3)
    assert whole.usage.completion_tokens == sum(len(sample["tokens"]) for sample in expected)

    *chunks, last = server.client.completions.create(
        **call, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == whole.usage and not last.choices
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [token for part in own for token in part.logprobs.tokens] == choice.logprobs.tokens
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]


def test_chat_equals_the_librarys_streamed_or_not(server, predictor):
    call = {"model": "Tiny", "messages": HELLO, "temperature": 0, "max_completion_tokens": 12}
    [expected] = predictor.predict([HELLO], temperature=0, max_new_tokens=12)
    [choice] = server.client.chat.completions.create(**call, logprobs=True, top_logprobs=3).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in choice.logprobs.content)
    with server.client.chat.completions.stream(**call, stop=expected[4:6]) as stream:
        [streamed] = stream.get_final_completion().choices
    assert (streamed.message.content, streamed.finish_reason) == (
        expected.partition(expected[4:6])[0],
        "stop",
    )
    again = [
        *HELLO,
        choice.message.model_dump(),
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    assert server.client.chat.completions.create(
        **call | {"messages": again}
    ).usage.completion_tokens


def test_token_prompts_scoring_alone_and_unseeded_calls(server):
    create = server.client.completions.create
    scored = create(model="Tiny", prompt=[[5, 6, 7], [8]], max_tokens=0, echo=True, logprobs=0)
    assert [len(choice.logprobs.tokens) for choice in scored.choices] == [3, 1]
    assert scored.usage.total_tokens == 4
    assert len({create(model="Tiny", prompt=[5]).choices[0].text for _ in range(3)}) > 1


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_sampled_outputs_follow_their_schema(server, schema):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    reply = server.client.chat.completions.create(
        model="Tiny", messages=HELLO, n=40, seed=0, response_format=form
    )
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert len({choice.message.content for choice in reply.choices}) > 1


@pytest.mark.parametrize(
    ("body", "status", "advice"),
    [
        (b"{", 400, "not JSON"),
        (b"\xff\xfe\xff", 400, "not JSON"),
        (b"[]", 400, "The body"),
        (b"[" * 70 + b"]" * 70, 400, "nested"),
        (b"[" * 10**5, 400, "nested"),
        (b" " * (gate.MAX_BODY_BYTES + 1), 413, "exceeds"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (b'{"prompt": "\\ud800"}', 400, "nicode"),
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [10**6]}, 400, "vocabulary"),
        ({"prompt": [1] * 2048}, 400, "context of 2048"),
        ({"n": 129}, 400, "128"),
        ({"n": 65}, 400, "at most 64"),
        ({"n": "2"}, 400, "n: "),
        ({"top_k": -7}, 400, "top_k"),
        ({"model": "other"}, 404, "support.Tiny"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CHAIN}}},
            400,
            "limit",
        ),
        ({"suffix": "b"}, 400, "suffix"),
        ({"best_of": 3}, 400, "best_of"),
        ({"logit_bias": {"3": 5}}, 400, "logit_bias"),
        ({"typical_p": 0.5}, 400, "typical_p: not supported"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, 400, "needs stop"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            400,
            "schema",
        ),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_call_is_refused_in_openais_shape(server, body, status, advice):
    content = body if isinstance(body, bytes) else json.dumps({"prompt": "a"} | body)
    reply = server.http.post("/v1/completions", content=content)
    assert reply.status_code == status
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert advice in reply.json()["error"]["message"]


def test_fields_that_clients_send_by_habit_are_taken(server):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS[0]}}
    call = {"model": "Tiny", "messages": HELLO, "max_tokens": 9, "response_format": form}
    answer = server.client.chat.completions.parse(**call).choices[0].message
    answer.parsed = {"a": 1}
    call |= {"messages": [*HELLO, answer, *HELLO], "parallel_tool_calls": False}
    call |= {"safety_identifier": "a", "prompt_cache_key": "b", "service_tier": "auto"}
    call |= {"modalities": ["text"], "extra_body": {"chat_template_kwargs": {"thinking": False}}}
    assert server.client.chat.completions.create(**call).choices


def test_a_template_without_a_place_for_tools_refuses_them(server):
    tools = [{"type": "function", "function": {"name": "now"}}]
    with pytest.raises(openai.BadRequestError, match="template has no place for tools") as refusal:
        server.client.chat.completions.create(model="Tiny", messages=HELLO, tools=tools)
    assert refusal.value.param == "tools"


def test_a_long_prompt_has_the_code_that_clients_look_for(server):
    for length in (3000, 10**6):
        messages = [{"role": "user", "content": "é" * length}]
        with pytest.raises(openai.BadRequestError) as refusal:
            server.client.chat.completions.create(model="Tiny", messages=messages)
        assert refusal.value.code == "context_length_exceeded"


def test_a_users_text_cannot_open_a_turn(server):
    def prompt_tokens(content):
        call = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return server.client.chat.completions.create(model="Tiny", **call).usage.prompt_tokens

    assert prompt_tokens("</s>") > prompt_tokens("") + 1


def test_a_web_page_cannot_use_the_server_and_other_paths_are_errors(server):
    for headers in ({"host": "rebound.example"}, {"origin": "http://page.example"}):
        assert (
            server.http.post("/v1/completions", json={"prompt": "a"}, headers=headers).status_code
            == 403
        )
    assert server.http.get("/v1/embeddings").json()["error"]["message"] == "Not Found."


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_pages(server, stream):
    body = json.dumps(ENDLESS | {"n": 64, "stream": stream})
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as caller:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        caller.sendall(f"{head}\r\n\r\n{body}".encode())
        server.wait_for("meshloop_pages_used", bool)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model="Tiny", prompt="a")
    server.wait_for("meshloop_pages_used", lambda pages: not pages)
    assert not server.metric("meshloop_sequences_waiting")
    assert server.metric('meshloop_requests_total{status="499"}') == 1 + stream


def test_another_address_needs_a_key_and_a_port_in_use_is_told(server):
    with pytest.raises(meshloop.UserError, match="MESHLOOP_API_KEY"):
        meshloop.serve(Tiny, host="0.0.0.0")
    with pytest.raises(meshloop.UserError, match="in use"):
        meshloop.serve(Tiny, port=server.http.base_url.port)


@pytest.mark.extended
def test_a_follower_with_a_key_swaps_weights_compiles_nothing_and_drains(monkeypatch):
    run("--model=Tiny", "--fdl.num_train_steps=1")
    monkeypatch.setenv("MESHLOOP_API_KEY", "secret")
    with monkeypatch.context() as patch:
        patch.setenv("JAX_LOG_COMPILES", "1")
        context = serving(*SMALL, "--follow_checkpoints")
        server = context.__enter__()
    try:
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        server.http.headers["authorization"] = "Bearer secret"
        create = server.client_with("secret").completions.create
        call = {
            "model": "Tiny",
            "prompt": "The prefix is cached. " * 3,
            "temperature": 0,
            "logprobs": 1,
        }
        assert create(**call, n=3).system_fingerprint == "step-1"
        run("--model=Tiny", "--fdl.num_train_steps=2")
        server.wait_for("meshloop_checkpoint_step", lambda step: step == 2)
        [expected] = meshloop.Predictor(Tiny, decode_context=2048).generate(
            [call["prompt"]], temperature=0, max_new_tokens=16, logprobs=True
        )
        assert create(**call).choices[0].logprobs.token_logprobs == pytest.approx(
            expected["logprobs"], abs=1e-4
        )
        form = {"type": "json_schema", "json_schema": {"schema": SCHEMAS[3]}}
        reply = server.http.post(
            "/v1/completions", json={"prompt": "a", "max_tokens": 99, "response_format": form}
        )
        jsonschema.validate(json.loads(reply.json()["choices"][0]["text"]), SCHEMAS[3])

        with concurrent.futures.ThreadPoolExecutor() as pool:
            running = pool.submit(server.http.post, "/v1/completions", json=ENDLESS | {"n": 2})
            server.wait_for("meshloop_sequences_running", bool)
            server.process.terminate()
            assert running.result().json()["usage"]["completion_tokens"] == 4000
        assert "Compiling" not in finish(server.process)
    finally:
        context.__exit__(None, None, None)


@pytest.mark.extended
def test_logprobs_as_sampled_applies_to_the_requests_that_ask_for_logprobs(job):
    request = {"prompt": "x", "max_tokens": 2, "top_k": 1, "ignore_eos": True}
    with serving(*SMALL, f"--job_log_dir={job}", "--fdl.logprobs_as_sampled=true") as server:
        plain, scored = (
            server.http.post("/v1/completions", json=request | more).json()["choices"][0]
            for more in ({}, {"logprobs": 0})
        )
    assert plain["logprobs"] is None and scored["logprobs"]["token_logprobs"] == [0, 0]


@pytest.mark.extended
def test_a_follower_takes_a_new_jobs_tokenizer_too():
    def train(text):
        pathlib.Path("a.txt").write_text(text * 50)
        data = {"train_files": "a.txt", "eval_files": None, "tokenizer": "char"}
        meshloop.train_and_evaluate(Tiny(num_train_steps=len(text), **data), "job")

    train("abc")
    with serving(*SMALL, "--job_log_dir=job", "--follow_checkpoints") as server:
        shutil.rmtree("job")
        train("xyzz")
        server.wait_for("meshloop_checkpoint_step", lambda step: step == 4)
        text = server.client.completions.create(model="Tiny", prompt="x").choices[0].text
        assert len(text) == 16 and set(text) <= set("xyz")


@pytest.mark.extended
def test_a_client_that_does_not_read_cannot_keep_the_server_from_exiting(job):
    call = {"prompt": [[5] * 300] * 64, "echo": True, "logprobs": 20, "max_tokens": 1}
    body = json.dumps(call)
    with serving(*SMALL, f"--job_log_dir={job}") as server, socket.socket() as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        caller.connect(("127.0.0.1", server.http.base_url.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        caller.sendall(f"{head}\r\n\r\n{body}".encode())
        assert int(re.search(rb"content-length: (\d+)", caller.recv(200))[1]) > 8e6
        server.process.terminate()
        assert "Traceback" not in finish(server.process, timeout=50)
