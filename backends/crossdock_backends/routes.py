"""The API routes that an engine may serve, with the path of each."""

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "embeddings": "/v1/embeddings",
    "responses": "/v1/responses",
    "rerank": "/v1/rerank",
    "tokenize": "/tokenize",
}

JOB_PATHS = {route: path for route, path in PATHS.items() if route != "tokenize"}

ONLY_READ = frozenset({"embeddings", "rerank", "tokenize"})
"""The routes that only run a prefill, and so never stream."""

RENDER_PATH = "/v1/chat/completions/render"
GENERATE_PATH = "/inference/v1/generate"
DERENDER_PATH = "/v1/chat/completions/derender"
DETOKENIZE_PATH = "/detokenize"
