"""PaliGemma's tokenizer as openpi has it: one SentencePiece file, which anyone may download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import SENTENCEPIECE_FILE, CheckpointFolder
from vlatune.plugins import require_package


class SentencePieceTokenizer:
    """Tokenizes as openpi does, and is called as a Hugging Face tokenizer is."""

    def __init__(self, folder: CheckpointFolder) -> None:
        require_package("sentencepiece", SENTENCEPIECE_FILE, "vla")
        import sentencepiece

        # This avoids `folder.file`, which would add a tokenizer that lies beside the weights to
        # the checkpoint hash. The fingerprint covers the tokenizer.
        path = folder.path / SENTENCEPIECE_FILE
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._file_content = path.read_bytes()
            self._model.LoadFromSerializedProto(self._file_content)
        except (OSError, RuntimeError):
            raise InputError(
                f"{path} cannot be read as a SentencePiece model. Copy or download it again."
            ) from None

    def __call__(self, text: str | Sequence[str], verbose: bool = False) -> dict[str, Any]:
        """Return the token ids of one text, or a list of them for several, under "input_ids"."""
        if isinstance(text, str):
            return {"input_ids": self._encode(text)}
        return {"input_ids": [self._encode(row) for row in text]}

    def save_pretrained(self, folder: Path) -> None:
        """Write the tokenizer's file into `folder`."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SENTENCEPIECE_FILE).write_bytes(self._file_content)

    def _encode(self, text: str) -> list[int]:
        """Return the start token and the text's tokens. A final line break is encoded apart."""
        tokens = self._model.encode(text.removesuffix("\n"), add_bos=True)
        if text.endswith("\n"):
            tokens += self._model.encode("\n")
        return tokens
