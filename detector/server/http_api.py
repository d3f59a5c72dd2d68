"""The plain HTTP API under /api, with its OpenAPI page."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Form, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field, ValidationError

from detector import __version__
from detector.core.results import Mode, Result
from detector.errors import PhotoError
from detector.media.files import LIMITS
from detector.media.photo import encode_image
from detector.reporting.cards import render_report
from detector.reporting.overlay import annotated
from detector.server.flags import FlagRequest, submit_flag, withdraw_flag
from detector.server.responses import NO_STORE, add_error_handlers
from detector.server.scheduler import JobHandle
from detector.server.services import Services

DISCONNECT_POLL_SECONDS = 0.2
ERROR_RESPONSES: dict[int | str, dict] = {
    413: {"description": "The upload is too large"},
    422: {"description": "The file cannot be read: `error` names the cause"},
    429: {"description": "Too many requests"},
}


class AnalyzeRequest(BaseModel):
    mode: Mode = "full"


class MapRequest(AnalyzeRequest):
    member: str | None = Field(None, description="Default: the member with the strongest evidence")


class ReportRequest(AnalyzeRequest):
    file_name: str | None = Field(None, description="Default: the name of the uploaded file")


type UploadHandler = Callable[[JobHandle, Path, Any], Response]


def create_app(services: Services) -> FastAPI:
    # FastAPIOffline serves the OpenAPI page's scripts itself instead of linking to a CDN.
    app = add_error_handlers(FastAPIOffline(title="Facetell", version=__version__, redoc_url=None))

    def add_upload_route(route: str, action: str, model: type[BaseModel], **options: Any) -> Callable:
        """The form is declared by hand, because FastAPI would read the upload before the rate limit is checked."""
        schema: dict[str, Any] = model.model_json_schema() | {"required": ["file"]}
        schema["properties"]["file"] = {"type": "string", "format": "binary", "description": f"Up to {LIMITS}"}
        body = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}

        def register_handler(handler: UploadHandler) -> None:
            @app.post(route, name=handler.__name__, description=handler.__doc__, openapi_extra=body, **options)
            async def handle_request(request: Request) -> Response:
                return await _handle_upload(services, request, action, model, handler)

        options["responses"] = ERROR_RESPONSES
        return register_handler

    @add_upload_route("/analyze", "checks", AnalyzeRequest, response_model=Result)
    def analyze(job: JobHandle, path: Path, form: AnalyzeRequest) -> Response:
        """Check the faces in a photo or a clip."""
        result = services.analyze_file(job, path, form.mode).result
        return JSONResponse(result, 422 if result["error"] else 200, NO_STORE)

    @add_upload_route("/map", "checks", MapRequest, response_class=Response)
    def get_map(job: JobHandle, path: Path, form: MapRequest) -> Response:
        """Return a PNG of the photo, or of a clip's highest-scoring frame, with its boxes and saliency map."""
        members = services.manifest.get_scoring_members(form.mode)
        if form.member and form.member not in members:
            raise HTTPException(400, f"`member` must be one of: {', '.join(members)}.")
        image = annotated(services.require_analysis(job, path, form.mode), form.member)
        return Response(encode_image(image, "PNG"), media_type="image/png", headers=NO_STORE)

    @add_upload_route("/report", "checks", ReportRequest, response_class=HTMLResponse)
    def get_report(job: JobHandle, path: Path, form: ReportRequest) -> Response:
        """Return the report as one self-contained HTML page."""
        analysis = services.require_analysis(job, path, form.mode)
        return HTMLResponse(render_report(analysis, services.manifest, form.file_name), headers=NO_STORE)

    @add_upload_route("/flag", "flags", FlagRequest)
    def flag(job: JobHandle, path: Path, form: FlagRequest) -> Response:
        """Store a photo, or one frame of a clip, for moderators to label. Returns `receipt`."""
        return JSONResponse({"receipt": submit_flag(services, job, path, form)}, headers=NO_STORE)

    @app.post("/withdraw", dependencies=[Depends(services.create_job_dependency("withdrawals"))])
    async def withdraw(receipt: Annotated[str, Form()] = "") -> dict[str, str]:
        """Erase a flag. It is idempotent."""
        return {"message": await services.run_in_thread(withdraw_flag, services, receipt)}

    return app


async def _handle_upload(
    services: Services, request: Request, action: str, model: type[BaseModel], handler: UploadHandler
) -> Response:
    visitor = services.rate_limiter.identify_visitor(request)
    services.rate_limiter.consume_quota(visitor, action)
    fields, uploads = await services.uploads.receive_form(request, visitor)  # Before admission, as it may stall.
    try:
        if len(uploads) != 1:
            raise HTTPException(400, "Send one photo or clip, as the multipart field `file`.")
        form = model.model_validate(
            {"file_name": uploads[0].name} | {key: text for key, text in fields.items() if text}
        )
        with services.uploads.pin_upload(uploads[0].path), services.scheduler.admit_job(visitor) as job:
            future = services.run_in_thread(handler, job, uploads[0].path, form)
            while not (await asyncio.wait([future], timeout=DISCONNECT_POLL_SECONDS))[0]:
                if await request.is_disconnected():
                    raise HTTPException(400, "The connection was closed.")
            return future.result()
    except ValidationError as error:
        raise HTTPException(400, " ".join(f"`{one['loc'][0]}`: {one['msg']}." for one in error.errors())) from None
    except PhotoError as error:
        raise HTTPException(422, str(error)) from None
    finally:
        services.uploads.discard_uploads(upload.path for upload in uploads)
