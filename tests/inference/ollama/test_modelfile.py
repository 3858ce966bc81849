"""What a Modelfile says, and what an export says of it. test_real_ollama.py has Ollama read it."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers import AutoTokenizer

from tests.inference.gguf.small_models import BOS, END_OF_TURN, EOS, TEMPLATE, write_family
from tests.inference.ollama.templates import TEMPLATES
from workbench.inference.export_record import export_record
from workbench.inference.gguf.exporting import plan_gguf
from workbench.inference.gguf.quantization import gguf_options
from workbench.inference.ollama.go_template import string
from workbench.inference.ollama.layout import SYSTEM, conversation, find_layout
from workbench.inference.ollama.modelfile import can_hold, write_modelfile
from workbench.inference.serving import ollama_command
from workbench.inference.stored_model import find_stored_model

SAID = st.text(' \n\t\u00a0"{}aé中', max_size=4).flatmap(
    lambda padding: st.sampled_from([f"{padding}a", f"a{padding}", f"{padding}a{padding}"])
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "llama3", max_position_embeddings=131_072)


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture
def written(model, tmp_path):
    """Writes the Modelfile with another template, and returns its text and the warnings about it."""

    def written(template=None, **recorded):
        record = export_record(find_stored_model(str(model)))
        plan = plan_gguf(record, gguf_options(None, None))
        if template:
            record.prompt_format.tokenizer.chat_template = template
        write_modelfile(tmp_path, replace(record, **recorded), plan)
        warnings = [finding.message for finding in record.source.findings if finding.level == "warning"]
        return (tmp_path / "Modelfile").read_text("utf-8"), warnings

    return written


def test_it_has_the_stops_the_system_prompt_greedy_settings_and_no_bos(written):
    text, warnings = written(system_prompt='Say "hi".')
    lines = text.splitlines()
    assert lines[0] == "FROM ./model.gguf" and 'SYSTEM """Say "hi"."""' in lines
    assert [line.removeprefix("PARAMETER ") for line in lines if line.startswith("PARAMETER")] == [
        "num_ctx 8192",
        f'stop "{EOS}"',
        f'stop "{END_OF_TURN}"',
        "temperature 0",
        "repeat_penalty 1",
    ]
    assert BOS not in text and not warnings


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_layout_writes_what_its_template_does(tokenizer, name):
    def render(messages):
        options = {"chat_template": TEMPLATES[name], "add_generation_prompt": True, "tokenize": False}
        try:
            return tokenizer.apply_chat_template(messages, **options)
        except TemplateError:
            return None

    without_system, with_system = find_layout(render, None), find_layout(render, SYSTEM)
    assert (with_system is None) == (name == "mistral_v3")

    @given(st.none() | SAID if with_system else st.none(), st.lists(st.tuples(SAID, SAID), max_size=3), SAID)
    def check(system, exchanges, question):
        texts = [*(text for exchange in exchanges for text in exchange), question]
        layout = with_system if system else without_system
        assert layout.render(system, texts) == render(conversation(system, texts))

    check()


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("message.content | upper", "cannot express the chat template"),
        ("message.content | tojson", "for: a single question"),
        ("loop.index ~ message.content", "for: several turns"),
        ("message.content.strip(' ')", "for: white space around a message"),
        ("message.content.split('</think>')[-1]", "for: an earlier answer with <think> in it"),
    ],
)
def test_what_ollama_cannot_express_is_named(written, content, warning):
    text, (found,) = written(TEMPLATE.replace("message.content", content))
    assert warning in found
    assert "\nTEMPLATE " in text  # or Ollama would choose one of its own


@given(st.text() | st.text('"\\\n {}-'))
def test_any_text_becomes_a_string_that_a_modelfile_keeps(text):
    literal = string(text)
    assert can_hold(literal) and literal.count('"') == 2
    assert literal[1:-1].encode("ascii", "backslashreplace").decode("unicode_escape") == text


def test_the_command_names_the_model_as_ollama_allows():
    assert ollama_command("-My model_2/") == (
        "ollama create my-model-2 --file './-My model_2/Modelfile' && ollama run my-model-2"
    )
