"""Open a Hugging Face model or PEFT adapter by id or folder, or wrap one that is already loaded."""

import gc
import json
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

import torch
import transformers
from accelerate import PartialState, dispatch_model
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import load_file

from llmcal.adapters.hf.causal import CausalAdapter
from llmcal.adapters.hf.classifier import ClassifierAdapter
from llmcal.adapters.hf.encoder import Embedding, EncoderAdapter, Stage
from llmcal.adapters.hf.local import Seq2SeqAdapter
from llmcal.adapters.hf.patches import (
    UNTRUSTED,
    has_process_group,
    optional_file,
    quietly,
    refusing_hub_kernels,
)
from llmcal.errors import LlmcalError, first_few, first_line

if TYPE_CHECKING:  # the settings need a package that a bare GPU machine lacks
    from llmcal.settings import LocalFlags

ADAPTER_CONFIG = "adapter_config.json"
MODULES = "modules.json"  # of a sentence-transformers model
NOT_FOUND = "there is no such folder, and no such model on the Hub (if it is private: `hf auth login`)"
GGUF = (
    "is in GGUF format, which llama.cpp runs. Serve it with `llama-server --model FILE.gguf`, and pass "
    "--base-url http://127.0.0.1:8080/v1"
)
HEADS = ("score.weight", "classifier.weight", "out_proj.weight")


@dataclass(frozen=True)
class Checkpoint:
    """What a model's id or folder holds, found without loading its weights."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @classmethod
    def named(cls, model: Any, settings: "LocalFlags") -> "Checkpoint":
        path = Path(model)
        if path.is_dir():
            is_gguf = any(path.glob("*.gguf")) and not any(path.glob("*config.json"))
        else:
            is_gguf = str(model).lower().endswith((".gguf", "-gguf"))
        if is_gguf:
            raise LlmcalError(f"{model} {GGUF}")
        name = str(path.resolve() if path.is_dir() else model)
        return cls(name, settings.get("revision"), settings.get("trust_remote_code", False))

    @property
    def source(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def has(self, file: str) -> bool:
        return optional_file(self.name, file, self.revision) is not None

    def json(self, file: str) -> dict[str, Any] | None:
        path = optional_file(self.name, file, self.revision)
        return json.loads(Path(path).read_text(encoding="utf-8")) if path else None

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The settings of a PEFT adapter, or None for a whole model."""
        if not Path(self.name).is_dir() and self.has("config.json") and not self._lists(ADAPTER_CONFIG):
            return None
        settings = self.json(ADAPTER_CONFIG)
        if settings and not find_spec("peft"):
            raise LlmcalError(f"{self.name} is a PEFT adapter: `pip install peft` to load it")
        return settings

    @property
    def tunes_a_classifier(self) -> bool:
        return (self.adapter or {}).get("task_type") == "SEQ_CLS"

    @cached_property
    def base(self) -> "Checkpoint":
        if not self.adapter:
            return self
        if not (name := self.adapter.get("base_model_name_or_path")):
            raise LlmcalError(f"{self.name}: {ADAPTER_CONFIG} does not name its base_model_name_or_path")
        return Checkpoint(name, self.adapter.get("revision"), self.trust_remote_code)

    @cached_property
    def config(self) -> Any:
        """A config that was saved beside a classifier's adapter wins, because it names the labels."""
        home = self if self.tunes_a_classifier and self.has("config.json") else self.base
        return transformers.AutoConfig.from_pretrained(home.name, **home.source)

    def tokenizer(self) -> Any:
        home = self if self.base is self or self.has("tokenizer_config.json") else self.base
        tokenizer = transformers.AutoTokenizer.from_pretrained(home.name, **home.source)
        # Multimodal models used to keep their template with the processor.
        if not tokenizer.chat_template and hasattr(self.config, "vision_config"):
            tokenizer.chat_template = (home.json("chat_template.json") or {}).get("chat_template")
        return tokenizer

    @property
    def is_classifier(self) -> bool:
        kinds = self.config.architectures or ()
        return self.tunes_a_classifier or any(kind.endswith("ForSequenceClassification") for kind in kinds)

    @cached_property
    def is_encoder(self) -> bool:
        if self._lists(MODULES):  # a cross-encoder lists its modules too
            return not (self._lists("config.json") and self.is_classifier)
        return not self.is_classifier and _only_encodes(self.config)

    @cached_property
    def embedding(self) -> Embedding:
        """What the files of sentence-transformers say of an encoder."""

        def settings(file: str) -> Any:
            return self.json(file) if self._lists(file) else {}

        stages = []
        for module in settings(MODULES):
            kind, folder = module["type"].rpartition(".")[2], PurePosixPath(module["path"])
            config, weights = {}, {}
            if kind == "Transformer":
                config = settings("sentence_bert_config.json")
            elif kind in ("Pooling", "Dense"):
                config = settings(str(folder / "config.json"))
                if not config:
                    raise LlmcalError(f"{self.name} lacks {folder}/config.json")
            if kind == "Dense":
                path = optional_file(self.name, str(folder / "model.safetensors"), self.revision)
                kind, weights = (kind, load_file(path)) if path else ("Dense without safetensors", {})
            stages.append(Stage(kind, config, weights))
        return Embedding.of(stages, settings("config_sentence_transformers.json")) if stages else Embedding()

    def commit(self) -> str | None:
        for file in () if Path(self.name).is_dir() else ("config.json", ADAPTER_CONFIG):
            if isinstance(path := try_to_load_from_cache(self.name, file, revision=self.revision), str):
                return Path(path).parent.name  # the cache keeps files in snapshots/<commit>/
        return self.revision

    def _lists(self, file: str) -> bool:
        """Offline, a file that the cache has never heard of counts as absent."""
        try:
            return self.has(file)
        except OSError:
            return False

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            with quietly(), nullcontext() if self.trust_remote_code else refusing_hub_kernels():
                yield
        except LlmcalError:
            raise
        except Exception as error:  # the Hub client and each file format have errors of their own
            raise LlmcalError(f"cannot load the model {self.name}: {self._explained(error)}") from error

    def _explained(self, error: BaseException) -> str:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, GatedRepoError):
                return f"it is gated. Ask for access at huggingface.co/{self.name}, then run `hf auth login`"
            if isinstance(cause, RepositoryNotFoundError) or "Repo id must" in str(cause):
                return NOT_FOUND
            cause = cause.__cause__
        if "trust_remote_code" in str(error):
            return "it runs code of its own. If you trust that code, pass --trust-remote-code"
        return first_line(error)


class Tuning:
    """Puts a PEFT adapter on its base model, with every one of its weights."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import peft

        self.checkpoint = checkpoint
        weights = peft.load_peft_weights(checkpoint.name, device="cpu", revision=checkpoint.revision)
        self.shapes = {key: tuple(value.shape) for key, value in weights.items()}

    @property
    def is_multimodal(self) -> bool:
        """The class with a vision tower names its text layers otherwise than the causal class does."""
        return any(".language_model." in key for key in self.shapes)

    def head_settings(self, config: Any) -> dict[str, Any]:
        """The arguments that give the base model a classification head of the adapter's size."""
        if not self.checkpoint.tunes_a_classifier:
            return {}
        sizes = self._rows_of(*HEADS)
        if sizes and min(sizes) != config.num_labels:
            return {"num_labels": min(sizes)}
        return {"id2label": config.id2label, "pad_token_id": config.pad_token_id}

    def supplies(self, key: str) -> bool:
        return any(name.endswith(f".{key}") for name in self.shapes)

    def applied_to(self, model: Any, vocabulary: int) -> Any:
        import peft

        name, revision = self.checkpoint.name, self.checkpoint.revision
        self._resize(model, vocabulary)
        config = peft.PeftConfig.from_pretrained(name, revision=revision)
        config.inference_mode = True
        with warnings.catch_warnings():  # what it would warn of is an error here
            warnings.simplefilter("ignore", UserWarning)
            tuned = peft.get_peft_model(model, config)
            result = tuned.load_adapter(name, "default", revision=revision)
        if stray := [*result.missing_keys, *result.unexpected_keys]:
            raise LlmcalError(
                f"{name} does not match its base model, so a part of the tuning would be dropped: "
                f"{first_few(stray, 3)}"
            )
        return tuned.eval()

    def _rows_of(self, *endings: str) -> list[int]:
        return [shape[0] for key, shape in self.shapes.items() if key.endswith(endings)]

    def _resize(self, model: Any, vocabulary: int) -> None:
        """Tuning may have added tokens."""
        embeddings = model.get_input_embeddings()
        path = next(name for name, module in model.named_modules() if module is embeddings)
        saved = self._rows_of(f"{path}.weight", f"{path}.base_layer.weight")
        size = saved[0] if saved else embeddings.num_embeddings
        # With trainable_token_indices PEFT saves only the new rows, so the tokenizer gives the size.
        if not saved and (self.checkpoint.adapter or {}).get("trainable_token_indices"):
            size = max(vocabulary, size)
        if size != embeddings.num_embeddings:
            with torch.random.fork_rng():  # the same new rows on every load, so that its checksum holds
                torch.manual_seed(0)
                model.resize_token_embeddings(size, mean_resizing=False)


def open_local(
    model: Any,
    tokenizer: Any = None,
    *,
    chat: bool = False,
    length_cap: int | None = None,
    **settings: Unpack["LocalFlags"],
) -> Any:
    name, revision = None, settings.get("revision")
    dtype, device = settings.get("dtype"), settings.get("device")
    if isinstance(tokenizer, str | os.PathLike):
        raise LlmcalError("tokenizer= takes a loaded tokenizer, and not its name")
    if isinstance(model, transformers.Pipeline):
        if not (model.model.can_generate() or _has_a_head(model.model)):
            raise LlmcalError(f"a {model.task} pipeline has neither a language model nor a text classifier")
        own = model.tokenizer or getattr(model.processor, "tokenizer", None)
        model, tokenizer = model.model, tokenizer or own
    embedding = None
    if isinstance(model, str | os.PathLike):
        checkpoint, place = Checkpoint.named(model, settings), _placement(device)
        with checkpoint.explaining_failure():
            embedding = checkpoint.embedding if checkpoint.is_encoder else None
            tokenizer = checkpoint.tokenizer() if tokenizer is None else tokenizer
            if chat and not tokenizer.chat_template:
                raise LlmcalError(f"{checkpoint.name} has no chat template: leave out --chat")
            model = _load(checkpoint, len(tokenizer), dtype or default_dtype(place), place)
        if not checkpoint.trust_remote_code:
            UNTRUSTED.add(model)
        name, revision = checkpoint.name, checkpoint.commit()
    elif dtype or device:
        raise LlmcalError("a loaded model is scored as it is: leave out dtype and device")
    elif _is_sentence_transformer(model):
        embedding, model, tokenizer = Embedding.of_loaded(model), model[0].auto_model, model.tokenizer
    elif tokenizer is None:
        raise LlmcalError("a loaded model needs its tokenizer: pass tokenizer=")
    elif is_encoder(model, settings):
        embedding, model = Embedding(), model.base_model
    loaded = model, tokenizer, name, revision, settings.get("max_length"), length_cap
    if embedding:
        return EncoderAdapter(*loaded, embedding=embedding)
    if _has_a_head(model):
        return ClassifierAdapter(*loaded)
    kind = Seq2SeqAdapter if model.config.is_encoder_decoder else CausalAdapter
    return kind(*loaded, share_prefixes=settings.get("share_prefixes", True))


def is_encoder(model: Any, settings: "LocalFlags") -> bool:
    if isinstance(model, str | os.PathLike):
        checkpoint = Checkpoint.named(model, settings)
        with suppress(LlmcalError), checkpoint.explaining_failure():  # opening the model raises it again
            return checkpoint.is_encoder
    if isinstance(model, transformers.PreTrainedModel):
        return not _has_a_head(model) and _only_encodes(model.config)
    return _is_sentence_transformer(model)


def classifier_config(model: Any, settings: "LocalFlags") -> Any:
    """Return the model's config, or None if it is no classifier."""
    if not isinstance(model, str | os.PathLike):
        model = model.model if isinstance(model, transformers.Pipeline) else model
        return model.config if _has_a_head(model) else None
    checkpoint = Checkpoint.named(model, settings)
    # An error is raised again when the model is opened, after any faults in the questions.
    with suppress(LlmcalError), checkpoint.explaining_failure():
        if checkpoint.is_classifier:
            return checkpoint.config
    return None


def default_dtype(place: Any) -> str:
    on_cuda = torch.cuda.is_available() if place == "auto" else place.type == "cuda"
    return "bfloat16" if on_cuda and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"


def _only_encodes(config: Any) -> bool:
    """Whether the model is of BERT's kind, with no head that was tuned for a task."""
    is_bidirectional = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    heads = ("ForCausalLM", "LMHeadModel", "Classification")
    is_tuned = any(kind.endswith(heads) for kind in config.architectures or ())
    return is_bidirectional and not decodes and not is_tuned


def _is_sentence_transformer(model: Any) -> bool:
    return any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__)


def _has_a_head(model: Any) -> bool:
    return any(type(module).__name__.endswith("ForSequenceClassification") for module in model.modules())


def _placement(device: str | None) -> Any:
    """Return one device, or "auto" to spread the model over all of them."""
    if device == "auto":
        return device
    if device is None or (device == "cuda" and has_process_group()):
        return PartialState().device
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise LlmcalError(f"the device {device} is not available: {first_line(error)}") from error


def _load(checkpoint: Checkpoint, vocabulary: int, dtype: str, place: Any) -> Any:
    if not checkpoint.adapter:
        return _load_base(checkpoint, None, dtype, place)
    tuning = Tuning(checkpoint)
    model = _load_base(checkpoint, tuning, dtype, place)
    if not any(parameter.is_meta for parameter in model.parameters()):
        return tuning.applied_to(model, vocabulary)
    # PEFT cannot tune offloaded layers. So the model is tuned on the CPU, and then spread as it was.
    places, folder = model.hf_device_map, TemporaryDirectory(prefix="llmcal-offload-")
    del model
    gc.collect()  # accelerate's hooks keep the first copy in memory
    tuned = tuning.applied_to(_load_base(checkpoint, tuning, dtype, "cpu"), vocabulary)
    weakref.finalize(tuned, folder.cleanup)
    dispatch_model(tuned.get_base_model(), places, offload_dir=folder.name)
    return tuned


def _load_base(checkpoint: Checkpoint, tuning: Tuning | None, dtype: str, place: Any) -> Any:
    model, loading = _auto_class(checkpoint, bool(tuning and tuning.is_multimodal)).from_pretrained(
        checkpoint.base.name,
        dtype=getattr(torch, dtype),
        device_map=place if place == "auto" else {"": place},
        output_loading_info=True,
        use_kernels=False,  # or transformers swaps layers for code that it fetches from the Hub
        **(tuning.head_settings(checkpoint.config) if tuning else {}),
        **checkpoint.base.source,
    )
    missing = [key for key in sorted(loading["missing_keys"]) if not (tuning and tuning.supplies(key))]
    if checkpoint.is_encoder:  # BERT's pooler is never read
        missing = [key for key in missing if not key.startswith("pooler.")]
    if missing:
        raise LlmcalError(f"{checkpoint.name} lacks weights, which would be random: {first_few(missing)}")
    for key in loading["missing_keys"] if tuning else ():  # or a replaced head's noise enters the checksum
        model.state_dict()[key].zero_()
    return model


def _auto_class(checkpoint: Checkpoint, tuned_as_multimodal: bool) -> Any:
    config = checkpoint.config
    if checkpoint.is_classifier:
        return transformers.AutoModelForSequenceClassification
    if checkpoint.is_encoder:
        is_half = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # such as T5's encoder
        return transformers.AutoModelForTextEncoding if is_half else transformers.AutoModel
    if any(kind.endswith("Classification") for kind in config.architectures or ()):
        raise LlmcalError(
            f"{checkpoint.name} is a {config.architectures[0]}, not a language model, an encoder or a "
            "sequence classifier"
        )
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and (tuned_as_multimodal or not is_causal):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
