"""The Check tab's "Dig deeper" panel: the re-sharing test and Score-CAM for the selected face."""

from collections.abc import AsyncGenerator
from functools import partial

import gradio as gr
from pydantic import BaseModel, Field

from detector.errors import FacetellError
from detector.explain.analysis import Analysis
from detector.explain.resharing import TRANSFORMS, Reshared, reshare
from detector.explain.scorecam import DEFAULT_CHANNELS, compute_score_cam
from detector.faces.cropping import FaceCrop
from detector.inference.predictor import Predictor
from detector.inference.progress import Progress
from detector.inference.saliency import SaliencyMap
from detector.reporting.cards import render_resharing, render_scorecam
from detector.reporting.overlay import has_visible_map
from detector.server.scheduler import JobHandle
from detector.ui.events import JobPanel, Page, Updates, create_button, create_html
from detector.ui.files import open_chosen_file
from detector.ui.sessions import PageRequest, Session

DETAIL_LEVELS = [("Rough, and quickest", 32), ("Normal", DEFAULT_CHANNELS), ("Fine, and slowest", 256)]


class ExplanationOptions(BaseModel):
    upload: str
    face: int = Field(1, ge=1)
    member: str | None = None
    channels: int = Field(DEFAULT_CHANNELS, ge=8, le=256)


class ExplanationPanel:
    def __init__(self, page: Page) -> None:
        self._services, manifest = page.services, page.services.manifest
        members = [(manifest.title(name), name) for name in manifest.get_scoring_members("full")]
        with gr.Accordion("Dig deeper", open=False, elem_id="explanations"):
            resharing_button = create_button("Would it survive re-sharing?")
            resharing_panel = JobPanel(page, "resharing")
            member = gr.Dropdown(
                [("Strongest evidence", ""), *members],
                label="Model for Score-CAM",
                info="Score-CAM draws a second kind of map, by masking parts of the face and scoring it again.",
                filterable=False,
                interactive=True,
            )
            channels = gr.Radio(DETAIL_LEVELS, value=DEFAULT_CHANNELS, label="Detail", interactive=True)
            scorecam_button = create_button("Draw a Score-CAM map")
            scorecam_panel = JobPanel(page, "scorecam")
        self._findings = create_html(elem_id="findings")
        self._panels = (resharing_panel, scorecam_panel)
        self.outputs = [self._findings, *resharing_panel.outputs, *scorecam_panel.outputs]

        js = "(member, channels) => createRequest(null, { ...getCardSelection(), member, channels })"
        for button, panel in ((resharing_button, resharing_panel), (scorecam_button, scorecam_panel)):
            for trigger in (button.click, panel.retry_button.click):
                page.bind_handler(trigger, partial(self._explain_face, panel), self.outputs, js, [member, channels])
            page.bind_handler(panel.cancel_button.click, panel.cancel_task, panel.outputs)

    def cancel_tasks(self, session: Session, request: PageRequest) -> Updates:
        updates = {self._findings: ""}
        for panel in self._panels:
            session.start_task(panel.name, request.sequence)
            updates |= panel.render_idle()
        return updates

    def render_findings(self, session: Session) -> Updates:
        return {self._findings: "".join(html for _, html in sorted(session.findings.items()))}

    async def _explain_face(
        self, panel: JobPanel, session: Session, request: PageRequest, http: gr.Request
    ) -> AsyncGenerator[Updates]:
        options, file, services = ExplanationOptions.model_validate(request.options), session.file, self._services
        if not file or file.upload != options.upload:
            return

        def compute_finding(job: JobHandle) -> str:
            with open_chosen_file(services, file) as path:
                analysis = services.require_analysis(job, path)
            if options.face > len(analysis.crops):
                raise FacetellError("This needs a photo with a face.")
            with services.scheduler.acquire_slot(job, is_long=True):
                render_finding = self._run_resharing if panel.name == "resharing" else self._run_scorecam
                return render_finding(job, analysis, options)

        def render_output(finding: str) -> Updates:
            session.findings[options.face, panel.name] = finding
            return self.render_findings(session)

        if (task := session.start_task(panel.name, request.sequence)).is_current:
            async for updates in panel.run_task(task, http, compute_finding, render_output):
                yield updates

    def _run_resharing(self, job: JobHandle, analysis: Analysis, options: ExplanationOptions) -> str:
        task = partial(_reshare_face, analysis, options.face - 1)
        rows = self._services.models.run_inference(job, task, len(TRANSFORMS))
        return render_resharing(analysis, options.face, rows, self._services.manifest)

    def _run_scorecam(self, job: JobHandle, analysis: Analysis, options: ExplanationOptions) -> str:
        index = options.face - 1
        member = options.member or analysis.top_contributors[index]
        if member not in analysis.maps[index]:
            raise FacetellError("This model judged the whole picture, not this face. Choose another model.")
        if not has_visible_map(analysis.result["faces"][index], member):
            raise FacetellError("This model found no sign of a fake in this face, so it has nothing to map.")
        task = partial(_compute_score_cam, analysis.crops[index], member, options.channels)
        saliency = self._services.models.run_inference(job, task, options.channels)
        return render_scorecam(analysis, options.face, member, saliency, self._services.manifest)


# Module-level, because they are pickled for the ZeroGPU worker.
def _reshare_face(analysis: Analysis, face_index: int, predictor: Predictor, progress: Progress) -> list[Reshared]:
    return reshare(predictor, analysis, face_index, progress)


def _compute_score_cam(
    crop: FaceCrop, member: str, channels: int, predictor: Predictor, progress: Progress
) -> SaliencyMap:
    return compute_score_cam(predictor, crop, member, channels, progress)
