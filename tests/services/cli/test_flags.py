"""Options from flags, the environment and a file."""

from contextlib import nullcontext

import pytest
from click.testing import CliRunner

from transom.services.cli import main, serve
from transom.services.engine.options import WorkerOptions
from transom.services.engine.speculation.config import SpeculativeConfig

FILE = """\
model: some/model
context: 2
port: "0"
kv-cache-size: 2 GiB
swa_scratch_reuse: off
no-block-reuse: yes
api-key: [a, b]
served-model-name: 1.10
threads:

context:
  max-num-tokens: '4096'
  kv-cache-size: 2GB
generation: &other
  max-batch-size: 7
router:
  max-local-prefill-length: 64
  generation-url: http://127.0.0.1:1
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run `serve` with a config file, and return the arguments with which it would start, or else its error."""
    monkeypatch.setattr(main, "import_transformers_without_torch", lambda: None)
    monkeypatch.setattr(main, "without_collections", nullcontext)
    monkeypatch.setattr(main, "set_up_logging", lambda *_: None)

    def invoke(content, *flags, **environment):
        (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        started = []
        monkeypatch.setattr(serve, "serve_all", lambda *arguments: started.extend(arguments))
        result = CliRunner().invoke(main.transom, ["serve", f"--config={tmp_path}/c.yaml", *flags], env=environment)
        if started:
            return started
        return f"{result.output}{result.exception}"

    return invoke


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_each_role_gets_its_section_over_the_top(run, encoding, newline):
    model, workers, server, router_options, _ = run(FILE.replace("\n", newline).encode(encoding))
    common = {"swa_scratch_reuse": "off", "no_block_reuse": True}
    assert [(role, options) for role, _, options in workers] == [
        *[("context", WorkerOptions(**common, kv_cache_size=2 * 10**9, max_num_tokens=4096))] * 2,
        ("generation", WorkerOptions(**common, kv_cache_size=2 << 30, max_batch_size=7)),
    ]
    assert (model, server.served_model_name, router_options.max_local_prefill_length) == ("some/model", "1.10", 64)
    assert [key.get_secret_value() for key in router_options.api_key] == ["a", "b"]


def test_a_flag_beats_the_environment_which_beats_the_file(run):
    variables = {"TRANSOM_KV_CACHE_SIZE": "1Gi", "TRANSOM_MAX_BATCH_SIZE": "8", "TRANSOM_NO_BLOCK_REUSE": "false"}
    model, workers, *_ = run(FILE, "--max-batch-size=9", TRANSOM_MODEL="other", TRANSOM_CONTEXT="1", **variables)
    assert model == "other"
    values = [(options.kv_cache_size, options.max_batch_size, options.no_block_reuse) for *_, options in workers]
    assert values == [(1 << 30, 9, False)] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("port: 0\nkv-cahce-size: 1GB", "line 2: there is no option kv-cahce-size; did you mean kv-cache-size?"),
        ("generaton:\n  port: 1", "did you mean generation?"),
        ("router:\n  dtype: float16", "dtype is not an option of router"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("speculative-config:\n  method: mtp\n  method: ngram", "line 3: method is given twice"),
        ("port: [1]", "port takes a plain value"),
        ("- port", "expected lines such as"),
        ("a: b: c", "line 1: this is not valid YAML"),
        (b"port: \xe9", "not UTF-8"),
        ("context:\n  kv-cache-size: 2,5GB", "--kv-cache-size 2,5GB: must be a size such as 2GiB, 2GB or 512MiB (from"),
        ("context:\n  model: a", "model must stand at the top"),
    ],
)
def test_a_bad_file_is_named_with_its_line(run, content, cause):
    assert cause in run(content)


def test_the_routers_text_options_come_from_all_three_places(run):
    content = "router:\n  reasoning-parser: none"
    *_, options, _ = run(content, "--tool-call-parser=hermes", TRANSOM_GENERATION_CONFIG="auto")
    assert (options.reasoning_parser, options.tool_call_parser, options.generation_config) == ("none", "hermes", "auto")


@pytest.mark.parametrize(
    ("content", "flags", "sizes"),
    [
        ("", ["--context-parallel-size=2"], [1, 2]),
        ("context-parallel-size: 2", [], [1, 2]),
        ("context:\n  context-parallel-size: 2", [], [2, 1]),  # which the worker then refuses
    ],
)
def test_context_ranks_that_are_given_to_both_roles_are_the_generation_workers(run, content, flags, sizes):
    _, workers, *_ = run(content, "--port=0", *flags)
    assert [options.context_parallel_size for *_, options in workers] == sizes


@pytest.mark.parametrize("partition", ["1,3,2", "[1, 3, 2]", "\n  - 1\n  - 3\n  - 2"])
def test_a_partition_in_a_file_may_be_a_list(run, partition):
    _, workers, *_ = run(f"pipeline-layer-partition: {partition}", "--port=0", "--pipeline-parallel-size=3")
    assert [options.layer_counts for *_, options in workers] == [(1, 3, 2)] * 2


@pytest.mark.parametrize(
    "written",
    [
        """'{"method": "ngram", "num_speculative_tokens": 8}'""",
        '{"method": "ngram", "num_speculative_tokens": 8}',
        "\n  method: ngram\n  num_speculative_tokens: 8",
        "\n  method: ngram\n  num-speculative-tokens: 8",
    ],
)
def test_a_speculative_config_in_a_file_may_be_json_or_yaml(run, written):
    _, workers, *_ = run(f"speculative-config: {written}", "--port=0")
    expected = SpeculativeConfig(method="ngram", num_speculative_tokens=8)
    assert [options.speculative_config for *_, options in workers] == [expected] * 2


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("ngram", "Invalid JSON"),
        ("[]", "must be a JSON object"),
        ("{}", "method: Field required"),
        ('{"method": "medusa"}', "method: Input should be 'ngram', 'draft_model', 'eagle3' or 'mtp'"),
        ('{"method": "ngram", "num_speculative_token": 3}', "did you mean num_speculative_tokens?"),
        ('{"method": "ngram", "parallel_drafting": true}', "'parallel_drafting' is not supported; its fields are"),
        ('{"method": "ngram", "num_speculative_tokens": 17}', "num_speculative_tokens: Input should be less than"),
        ('{"method": "eagle3"}', "the method eagle3 needs a model"),
        ('{"method": "ngram", "model": "m"}', "has no checkpoint of its own"),
        ('{"method": "mtp", "prompt_lookup_max": 3}', "are for the method ngram"),
        ('{"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 3}', "above prompt_lookup_max"),
        ('{"method": "mtp", "num_speculative_tokens_per_batch_size": [[9, 1, 1]]}', "from 9 down to 1"),
    ],
)
def test_a_bad_speculative_config_is_named(run, written, cause):
    assert cause in run("", f"--speculative-config={written}")


def test_a_bad_variable_is_named(run):
    assert "(from TRANSOM_THREADS)" in run("", TRANSOM_THREADS="many")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve --tokens-per-block 24", "--tokens-per-block 24: must be a power of two"),
        ("serve --kv-cache-size lots", "--kv-cache-size lots: "),
        ("context m --transfer-timeout nan", "--transfer-timeout nan: "),
        ("serve --api-server-count 0", "--api-server-count 0: "),
        ("serve --reasoning-parser qwen", "--reasoning-parser qwen: must be one of auto, none, deepseek_r1, "),
        ("serve --tool-call-parser llama", "--tool-call-parser llama: must be one of auto, deepseek_v3, "),
        ("serve --peer-reads often", "'often' is not one of 'auto', 'always', 'never'"),
        ("serve --generation-config vllm", "'vllm' is not one of 'auto', 'none'"),
        ("serve --pipeline-layer-partition 3,0", "--pipeline-layer-partition 3,0: must be a number of layers for each"),
        ("serve --pipeline-layer-partition 3,3", "has 2 stages, and --pipeline-parallel-size is 1"),
        ("serve --context-parallel-size 0", "--context-parallel-size 0: "),
        ("context m --nnodes 2 --node-rank 2", "--node-rank is 2, but --nnodes is 2"),
        ("plan m --for-context stages=2", "is not a worker's option and its value"),
        ("plan m --for-context data-parallel-size=x", "for the context worker, --data-parallel-size x: "),
        ("plan m --for-context data-parallel-size", "is not a worker's option and its value"),
        ("plan m --for-context headless", "for the context worker, --headless is for machines whose"),
        ("serve --kv-store valkey:6379", "--kv-store: must be a URL such as redis://HOST:6379"),
        ("serve --kv-store redis://h --no-block-reuse", "leaves nothing for --kv-store"),
        ("context m --kv-store-timeout 0", "--kv-store-timeout 0: "),
        ("doctor --kv-store redis://h/one", "--kv-store: its database must be a number"),
        ("serve --kv-retention-share 1", "--kv-retention-share 1: "),
        ("serve --port 70000", "--port 70000: "),
        ("generation m --request-read-timeout 0", "--request-read-timeout 0: "),
        ("router m --generation-url localhost:1", "is not a URL"),
    ],
)
def test_a_bad_option_is_named(arguments, cause):
    result = CliRunner().invoke(main.transom, arguments.split())
    assert result.exit_code == 2
    assert cause in result.output


def test_adapters_come_from_flags_variables_and_files_in_either_form(run, tmp_path, monkeypatch):
    def modules(*arguments, **environment):
        _, workers, server, _, _ = run(*arguments, **environment)
        assert all(worker.server.lora_modules == server.lora_modules for worker in workers)
        return [(module.name, module.path) for module in server.lora_modules]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    expected = [("a", str(tmp_path / "here")), ("b", "org/x=1")]
    as_json = '{"name": "b", "path": "org/x=1", "base_model_name": "m"}'
    assert modules("port: 0", "--lora-modules=a=here", "--lora-modules", as_json) == expected
    assert modules("port: 0", TRANSOM_LORA_MODULES="a=here b=org/x=1") == expected
    assert modules(f"port: 0\nlora-modules: [a=here, '{as_json}']") == expected


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["path"], "must be NAME=PATH"),
        (['{"name": "a"}'], "must be NAME=PATH"),
        (["{"], "must be NAME=PATH"),
        (["=path"], "name must have"),
        (["a="], "path must have"),
        (["a=x", "a=y"], "'a' is given twice"),
    ],
)
def test_a_malformed_adapter_is_refused(run, values, cause):
    assert cause in run("port: 0", *(f"--lora-modules={value}" for value in values))
