"""The options that describe a deployment, shared by `plan` and `replay`."""

from typing import Annotated

import typer

MODEL_HELP = "A bundled name, a geometry file, a Hugging Face id, a model folder or a config.json."

Tp = Annotated[int, typer.Option("--tp", metavar="N", help="Tensor parallel size.")]
Dcp = Annotated[int, typer.Option("--dcp", metavar="N", help="Decode context parallel size.")]
Pp = Annotated[int, typer.Option("--pp", metavar="N", help="Pipeline parallel size.")]
KvCacheDtype = Annotated[
    str, typer.Option(metavar="DTYPE", parser=str.lower, help="KV cache dtype, such as fp8.")
]
BlockSize = Annotated[
    int | None,
    typer.Option(metavar="N", help="vLLM's block size. A hybrid's block is a multiple of it."),
]
SpeculativeTokens = Annotated[
    int, typer.Option(metavar="N", help="Draft tokens per step. They enlarge a state.")
]
StateDtype = Annotated[
    str,
    typer.Option(metavar="DTYPE", parser=str.lower, help="A state's dtype, such as bfloat16."),
]
Engine = Annotated[
    str | None,
    typer.Option(metavar="NAME[:VERSION]", help="For --with: vllm or sglang, as in vllm:0.32."),
]
PageSize = Annotated[
    int | None, typer.Option(metavar="N", help="For --with: SGLang's page size. Default: 1.")
]
