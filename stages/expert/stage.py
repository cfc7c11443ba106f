"""The expert stage: run a plan's tasks concurrently, each after its dependencies."""

import asyncio
from dataclasses import replace

import orjson

from bus.events.decisions import ExpertResults, Plan, ReplanRequest, Task, TaskResult
from bus.events.requests import Event, Outcome, PlanCreated
from moebus.core.errors import MoebusError
from moebus.core.tasks import gather_or_cancel
from moebus.dialects.parameters import is_sampling_error
from stages.common import prompts
from stages.common.conversation import list_results
from stages.common.model_selection import select_expert_models
from stages.common.prompt_builder import PromptBuilder
from stages.common.toolset import ToolDefinition, Toolset, list_server_tools
from stages.direct.handler import DIRECT
from stages.expert.escalation import EscalatingTask
from stages.runtime.cancellation import DEADLINE_ERROR
from stages.runtime.context import StageContext
from stages.runtime.definition import Complete, Forward, StageDefinition, StageResult


async def run_experts(event: Event, context: StageContext) -> StageResult:
    if event.request.direct:
        return await DIRECT.handler(event, context)
    expert_round = ExpertRound(event, context)
    results = await expert_round.run_tasks()
    if refusal := next((result.error for result in results if is_sampling_error(result.error)), None):
        return Complete(Outcome(error=refusal), ExpertResults(results))
    if not event.get_decisions(ReplanRequest) and all(result.error and not result.drafts for result in results):
        return Complete(Outcome(error=results[0].error), ExpertResults(results))
    return Forward(ExpertResults(results, expert_round.is_final))


class ExpertRound:
    def __init__(self, event: Event, context: StageContext) -> None:
        self._event = event
        self._context = context
        self._plan = event.get_decisions(Plan)[-1]
        self._is_auxiliary = self._plan.chosen_by == "chore"
        self._prompt = PromptBuilder.from_event(event, context.services.config.history_max_turns)
        self._earlier_results = [result for result in list_results(event) if not result.error]
        self._server_tools: list[ToolDefinition] = []
        self._tasks: dict[str, asyncio.Task[TaskResult]] = {}
        self.is_final = False  # the only result can be the final answer
        self._is_only_task = len(self._plan.tasks) == 1 and not event.get_decisions(ReplanRequest)

    async def run_tasks(self) -> list[TaskResult]:
        tasks, template = self._plan.tasks, self._event.template
        if not self._is_auxiliary and any(template.get_expert(task.category).tools != [] for task in tasks):
            self._server_tools = await list_server_tools(self._context.recorder, self._context.services.toolbox.servers)
        if self._is_only_task:
            return [await self._run_task(tasks[0], [])]
        margin_s = self._context.recorder.remaining_s * (1 - self._context.services.config.tuning.expert_time_fraction)
        self._tasks = {task.id: asyncio.create_task(self._run_after_dependencies(task, margin_s)) for task in tasks}
        return await gather_or_cancel(*self._tasks.values())

    async def _run_after_dependencies(self, task: Task, margin_s: float) -> TaskResult:
        dependencies = [await self._tasks[task_id] for task_id in task.depends_on]
        try:
            async with self._context.recorder.timeout(margin_s):
                return await self._run_task(task, dependencies)
        except TimeoutError:
            return TaskResult(task, error=DEADLINE_ERROR)

    async def _run_task(self, task: Task, dependencies: list[TaskResult]) -> TaskResult:
        event, context = self._event, self._context
        toolset = (
            Toolset(context)
            if self._is_auxiliary
            else Toolset.from_event(event, context, task.category, task.task, self._server_tools)
        )
        if task.tool and not dependencies:
            call = await toolset.call_tool(task.tool, orjson.dumps(task.arguments).decode())
            if not call.failed:  # on failure, the expert executes the task
                return TaskResult(task, f"{call.name}({call.arguments}) gives:\n{call.result}", tools=[call])
        context.send_progress(f"Asking the {task.category} expert")
        has_judge = bool(event.template.judge_prompt) and not self._is_auxiliary
        try:
            models = await select_expert_models(event, context, task.category)
            runner = EscalatingTask(
                event,
                context,
                task,
                models,
                self._build_prompt(task, dependencies),
                toolset,
                self._is_only_task,
                has_judge,
            )
            result = await runner.execute_task()
        except MoebusError as error:
            context.send_progress(f"The {task.category} expert failed")
            return TaskResult(task, error=error.info, tools=toolset.calls)
        self.is_final = self._is_only_task and not (result.error or runner.needs_merge)
        return result

    def _build_prompt(self, task: Task, dependencies: list[TaskResult]) -> PromptBuilder:
        if self._is_auxiliary:
            return self._prompt
        role = self._event.template.get_expert(task.category).system_prompt or prompts.EXPERTS.get(task.category, "")
        notes = [prompts.format_result(result) for result in (*self._earlier_results, *dependencies)]
        if task.task and not (self._is_only_task and task.task == self._event.request.chat.question):
            notes.append((prompts.PLANNERS_NOTE if self._is_only_task else prompts.SUBTASK).format(task=task.task))
        return replace(self._prompt, role_prompt=role, notes=notes)


EXPERT = StageDefinition(name="expert", event_type=PlanCreated, handler=run_experts, handles_direct=True)
