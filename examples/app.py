"""The backend of a headshot app, which trains a LoRA for each customer. See docs/guides/app.md.

IT HAS NO LOGIN. Anyone who can reach it can spend your money, and use or delete any customer's LoRA.
Add your own login before you deploy it, and take the customer's id from there.

It keeps no state of its own, so any number of servers can run it, and any of them can take any request.
"""

import base64
import contextlib
import hashlib
import json
import logging
import os
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Body, FastAPI, HTTPException, Request, UploadFile
from fastapi.responses import JSONResponse

from lorapod.client import AsyncClient, JobError, Status

ENDPOINT = os.environ["APP_ENDPOINT"]
WEBHOOK_SECRET = os.environ["APP_WEBHOOK_SECRET"]
WEBHOOK = f"{os.environ['APP_URL'].rstrip('/')}/webhook?{urlencode({'secret': WEBHOOK_SECRET})}"
TRAINING = {"trigger_word": "ohwx", "sample_prompts": [], "max_cost_usd": 5}  # The model is the endpoint's.
MAX_PHOTOS = 30
MAX_PHOTO_BYTES = 20_000_000

logger = logging.getLogger(__name__)
client = AsyncClient()


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    if len(WEBHOOK_SECRET) < 32:
        raise RuntimeError("Set APP_WEBHOOK_SECRET to at least 32 random characters.")
    async with client:
        yield


app = FastAPI(title="Headshots", lifespan=lifespan)


def notify(customer: str, news: dict[str, Any]) -> None:
    """Tell a customer that a job has ended. The same news may come more than once.

    Replace this with your email or your database. Anyone who reads a picture's link can open it.
    """
    print(json.dumps({"customer": customer} | news), flush=True)  # noqa: T201


def job_name(customer: str) -> str:
    """Return a valid name for any id. Removing odd characters instead could give two customers the same name."""
    return "headshots-" + hashlib.sha256(customer.encode()).hexdigest()[:32]


def describe(status: Status) -> dict[str, Any]:
    """Return the part of a status that a customer may see."""
    result = status.result or {}
    return {
        "action": status.action,
        "state": status.state,
        "fraction": status.fraction,
        "error": result.get("code"),
        "pictures": [image.get("url") for image in result.get("images", [])],
    }


async def training_status(name: str) -> Status | None:
    """Return the status of the job, whichever server has sent it, or None if there is no such job."""
    try:
        job = await client.job(name, endpoint=ENDPOINT)
    except JobError as error:
        if error.reason == "no_such_job":
            return None
        raise
    return await job.advance()  # This sends a paused job again, in case its webhook was lost.


@app.post("/customers/{customer}/photos", status_code=202)
async def train(customer: str, photos: list[UploadFile]) -> dict[str, Any]:
    """Start training on the photos. Sending the same photos again starts no second job."""
    if len(photos) > MAX_PHOTOS or any((photo.size or 0) > MAX_PHOTO_BYTES for photo in photos):
        raise HTTPException(413, f"Send at most {MAX_PHOTOS} photos of up to {MAX_PHOTO_BYTES // 10**6} MB each.")
    # Customers' file names may repeat, or be anything at all. lorapod reads a photo's format from its content.
    numbered = {f"{index}.jpg": photo for index, photo in enumerate(photos)}
    files = {name: base64.b64encode(await photo.read()).decode() for name, photo in numbered.items()}
    params = TRAINING | {"name": job_name(customer), "dataset_files": files, "metadata": {"customer": customer}}
    try:
        offer = await client.prepare({"params": params}, endpoint=ENDPOINT, webhook=WEBHOOK)
    except JobError as error:
        if not error.files:
            raise
        bad_photos = [{"photo": numbered[bad["file"]].filename, "reason": bad["reason"]} for bad in error.files]
        raise HTTPException(422, {"bad_photos": bad_photos}) from None
    job = await client.submit(offer)
    return describe(await job.status())


@app.get("/customers/{customer}")
async def progress(customer: str) -> dict[str, Any]:
    status = await training_status(job_name(customer))
    if status is None:
        raise HTTPException(404, "There are no photos yet.")
    return describe(status)


@app.post("/customers/{customer}/headshots", status_code=202)
async def generate(customer: str, scene: Annotated[str, Body(embed=True, max_length=500)]) -> dict[str, Any]:
    """Start generating a headshot. It goes to the store, and the customer is sent its link."""
    if (await progress(customer))["state"] != "finished":
        raise HTTPException(409, "Training has not finished.")
    prompt = f"a headshot of [trigger], {scene}"
    params = {"name": job_name(customer), "prompts": [prompt], "metadata": {"customer": customer}}
    offer = await client.prepare({"action": "generate", "params": params}, endpoint=ENDPOINT, webhook=WEBHOOK)
    job = await client.submit(offer)
    return describe(await job.status())


@app.delete("/customers/{customer}", status_code=204)
async def delete(customer: str) -> None:
    """Stop any training, and delete the photos, the LoRA and the headshots."""
    await client.delete(job_name(customer), endpoint=ENDPOINT)


@app.post("/webhook")
async def webhook(request: Request, secret: str = "") -> None:
    """Take RunPod's call at the end of a run. After any status but 200, RunPod calls again."""
    if not secrets.compare_digest(secret.encode(), WEBHOOK_SECRET.encode()):
        raise HTTPException(403)
    try:
        status = await client.handle_webhook(await request.body(), endpoint=ENDPOINT)
    except JobError as error:
        if error.reason == "no_such_job":  # The customer has been deleted.
            return
        raise
    if not (status.has_ended and status.metadata):
        return
    customer = status.metadata["customer"]
    if status.action == "generate" and await training_status(job_name(customer)) is None:
        await delete(customer)  # The customer was deleted meanwhile, and a lost worker may have left a picture.
    else:
        notify(customer, describe(status))


@app.exception_handler(JobError)
async def refuse(request: Request, error: JobError) -> JSONResponse:
    """Log the error, and answer with its code alone. Its message is for you, and may name your store."""
    logger.error("%s %s failed: %s", request.method, request.url.path, error)
    http_status = {"conflict": 409, "dataset": 422}.get(error.code, 503)
    return JSONResponse({"detail": {"error": error.code}}, http_status)
