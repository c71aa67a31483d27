"""A page for trying the model in a browser. It is a client of the public routes like any other."""

from fastapi import APIRouter

from headlong.server.service import Service

PAGES = ("/playground",)


def create_router(service: Service) -> APIRouter:
    return APIRouter()
