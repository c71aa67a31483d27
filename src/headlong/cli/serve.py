"""Serve a model over the OpenAI API."""

import argparse

from headlong.cli.flags import engine_keywords, integer

USAGE = "[options]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="Address to listen on. Default: %(default)s.")
    parser.add_argument("--port", type=integer(0, 65535), default=8000, help="Port to listen on. Default: %(default)s.")
    parser.add_argument("--api-key", metavar="KEY", help="Require this key as a bearer token.")
    parser.add_argument("--served-model-name", metavar="NAME", help="The model's name in the API; by default MODEL.")


def run(args: argparse.Namespace) -> int:
    from headlong.server.run import serve

    serve(
        args.model,
        engine_keywords(args),
        host=args.host,
        port=args.port,
        api_key=args.api_key,
        served_model_name=args.served_model_name,
    )
    return 0
