"""What decides the values in a deployment's cache, beside the weights and the tokens.

A root key covers every setting that could change a byte. This covers only those that change what
the values mean, so it tells which deployments can read each other's entries by converting them.
"""

from msgspec import Struct


class Provenance(Struct, frozen=True):
    """A stored format. The keys of its tables are the words that name a difference to the user."""

    engine: str
    version: str
    facts: dict[str, str]
    """Must be equal on any engine."""
    engine_facts: dict[str, str] = {}
    """Must be equal on any version of one engine."""
    version_facts: dict[str, str] = {}
    """Must be equal on one version. Another version builds their source differently."""
    drafter: str = ""
    """Covers the draft layers, if there are any."""
    default_state_dtype: str = ""
    stays_in_version: str = ""
    stays_in_engine: str = ""
    """Why no other version, or no other engine, is known to compute the same values."""

    def why_not_from(self, writer: "Provenance") -> str | None:
        """Why this deployment cannot use the values that `writer` computed; None if it can."""
        ours, theirs = dict(self.facts), dict(writer.facts)
        if self.engine != writer.engine:
            if reason := self.stays_in_engine or writer.stays_in_engine:
                return reason
        else:
            ours, theirs = ours | self.engine_facts, theirs | writer.engine_facts
            if self.version == writer.version:
                ours, theirs = ours | self.version_facts, theirs | writer.version_facts
            elif reason := self.stays_in_version or writer.stays_in_version:
                return reason
        if name := next((n for n in ours | theirs if ours.get(n) != theirs.get(n)), None):
            return f"they differ in {name}"
        if self.drafter and self.drafter != writer.drafter:
            return "the reader has draft layers that the writer lacks"
        return None

    def reads_state(self, ours: str, theirs: str) -> bool:
        """Whether a temporal state converts between two dtypes. None ends up coarser than both the
        reader's dtype and the model's default."""
        if (theirs, ours) == ("bfloat16", "float32"):
            return self.default_state_dtype == "bfloat16"
        return ours == theirs or (theirs, ours) == ("float32", "bfloat16")
