"""Taint analysis of a template's syntax tree, from message text and the date to the rendered output.

The template is never executed. Both sides of every branch are analysed, and each variable holds the join of its
possible values.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jinja2 import nodes

from polycone.scanning.package.heap import TEXT_FIELDS, AbstractHeap
from polycone.scanning.package.operations import evaluate_operation, evaluate_test, get_element, mark_fragments
from polycone.scanning.package.taint import EMPTY, WILDCARD, Taint, Trigger, create_taint, evaluate_search, join_values

_Call = nodes.Call | nodes.Filter
Scope = dict[str, Taint]
Branch = frozenset[Trigger]
"""The triggers that determine whether a statement is reached."""

MAX_STEPS = 400_000  # the longest real template takes a tenth of this limit
_INPUTS = {"messages": create_taint("messages"), "date_string": create_taint("date")}
_MUTATING_METHODS = frozenset(("append", "extend", "insert", "update", "setdefault", "add", "pop", "remove", "clear"))


class AnalysisLimitError(Exception):
    """A template exceeds the size or step limit of the analysis."""


def find_suspicious_triggers(template: nodes.Template) -> list[Trigger]:
    """Return the sorted triggers on which the output of `template` depends, by iterating to a fixed point.

    Raises:
        AnalysisLimitError: The analysis takes more than `MAX_STEPS` steps.
    """
    interpreter = _Interpreter()
    while True:
        previous = dict(interpreter.entries)
        output = interpreter.visit_block(template.body, dict(_INPUTS), frozenset())
        if interpreter.entries == previous:
            suspicious = (trigger for trigger in output.triggers if trigger.suspicious)
            return sorted({Trigger(trigger.line, trigger.source, True) for trigger in suspicious})


class _Interpreter(AbstractHeap):
    """An abstract interpreter for Jinja. Statements evaluate to the value that they output."""

    def __init__(self) -> None:
        super().__init__()
        self.macros: dict[str, tuple[nodes.Macro | nodes.CallBlock, Scope]] = {}
        self.call_stack: list[str] = []
        self.loop_stack: list[str] = []
        self.step_count = 0

    def visit_block(self, body: Sequence[nodes.Node], scope: Scope, branch: Branch) -> Taint:
        return join_values(self.visit_statement(node, scope, branch) for node in body)

    def visit_statement(self, node: nodes.Node, scope: Scope, branch: Branch) -> Taint:
        match node:
            case nodes.Output():
                parts = (self.visit(child, scope, branch) for child in node.nodes if not _is_raise_call(child))
                return join_values(part.as_text.guard_with(branch) for part in parts)
            case nodes.If():
                return self.visit_if([node, *node.elif_], node.else_, scope, branch)
            case nodes.For():
                return self.visit_for(node, scope, branch)
            case nodes.Assign():
                self.assign_target(node.target, self.visit(node.node, scope, branch), scope, branch)
            case nodes.AssignBlock():
                output = self.visit_filters(node.filter, node.body, scope, branch)
                self.assign_target(node.target, output, scope, branch)
            case nodes.FilterBlock():
                return self.visit_filters(node.filter, node.body, scope, branch)
            case nodes.With():
                inner = dict(scope)
                for target, value in zip(node.targets, node.values, strict=True):
                    self.assign_target(target, self.visit(value, scope, branch), inner, frozenset())
                return self.visit_block(node.body, inner, branch)
            case nodes.Macro():
                scope[node.name] = scope.get(node.name, EMPTY) | self.define_macro(node, scope)
            case nodes.CallBlock():
                self.merge("caller", self.define_macro(node, scope))
                return self.visit(node.call, scope, branch).guard_with(branch)
            case nodes.Break() | nodes.Continue() if self.loop_stack:
                self.merge(self.loop_stack[-1], Taint(triggers=branch))
            case nodes.ExprStmt():
                self.visit(node.node, scope, branch)
            case _:
                return self.visit_block(getattr(node, "body", ()), scope, branch)
        return EMPTY

    def define_macro(self, node: nodes.Macro | nodes.CallBlock, scope: Scope) -> Taint:
        self.macros[name := f"macro {id(node)}"] = node, scope
        return Taint(macros=frozenset((name,)))

    def visit_if(self, cases: list[nodes.If], else_body: list[nodes.Node], scope: Scope, branch: Branch) -> Taint:
        output, scopes = EMPTY, []
        for test, body in [*((case.test, case.body) for case in cases), (None, else_body)]:
            branch |= self.visit(test, scope, branch).test_triggers
            scopes.append(dict(scope))
            outer, self.in_system = self.in_system, self.in_system or _is_system_role_test(test)
            output |= self.visit_block(body, scopes[-1], branch)
            self.in_system = outer
        for name in {name for inner in scopes for name in inner}:
            scope[name] = join_values({inner.get(name, EMPTY) for inner in scopes})
        return output

    def visit_for(self, node: nodes.For, scope: Scope, branch: Branch) -> Taint:
        items, inner = self.visit(node.iter, scope, branch), dict(scope)
        self.assign_target(node.target, get_element(items), inner, frozenset())
        is_mapping = items.sources and _get_callee_name(node.iter) in ("items", "dictsort")
        if is_mapping and isinstance(node.target, nodes.Tuple):  # a key is not message text
            self.assign_target(node.target.items[0], items.control_taint, inner, frozenset())
        self.merge("field previtem", replace(items, constants=frozenset(), triggers=frozenset()))
        self.loop_stack.append(name := f"loop {id(node)}")
        branch |= items.triggers | self.visit(node.test, inner, branch).test_triggers | self.merge(name, EMPTY).triggers
        inner["loop"] = replace(items, constants=frozenset())
        output = self.visit_block(node.body, inner, branch)
        self.loop_stack.pop()
        return output | self.visit_block(node.else_, dict(scope), branch)

    def assign_target(self, target: nodes.Node, value: Taint, scope: Scope, branch: Branch) -> None:
        if isinstance(target, nodes.NSRef):
            self.merge(f"field {target.attr}", value.guard_with(branch))
        elif isinstance(target, nodes.Name):
            scope[target.name] = value.guard_with(branch)
        for element in getattr(target, "items", ()):
            self.assign_target(element, value, scope, branch)

    def visit_filters(self, chain: nodes.Filter | None, body: list[nodes.Node], scope: Scope, branch: Branch) -> Taint:
        if chain is None:
            return self.visit_block(body, dict(scope), branch)
        subject = self.visit_filters(chain.node, body, scope, branch)  # type: ignore[arg-type]
        return self.visit_operation(chain.name, subject, chain, scope, branch)

    def visit(self, node: nodes.Node | None, scope: Scope, branch: Branch) -> Taint:
        self.step_count += 1
        if self.step_count > MAX_STEPS:
            raise AnalysisLimitError
        evaluate = partial(self.visit, scope=scope, branch=branch)
        match node:
            case None:
                return EMPTY
            case nodes.TemplateData(data=constant) | nodes.Const(value=constant):
                return Taint(constants=frozenset(("" if constant is None else constant,)))
            case nodes.Name():
                return scope.get(node.name, EMPTY) | self.entries.get(node.name, EMPTY)
            case nodes.Getattr():
                return self.get_field(evaluate(node.node), node.attr)
            case nodes.Getitem(arg=nodes.Const(value=str(name))):
                return self.get_field(evaluate(node.node), name)
            case nodes.Getitem(arg=nodes.Const(value=int())):
                return get_element(evaluate(node.node))
            case nodes.Getitem():
                return self.get_item(evaluate(node.node), evaluate(node.arg), node.lineno)
            case nodes.Pair(key=nodes.Const(value=str(name))) if name in TEXT_FIELDS:
                return evaluate(node.value).relabel({"text"}, "messages")  # a message that the template constructs
            case nodes.Pair(key=nodes.Const(value=str(name))):
                return self.store_field(name, evaluate(node.value))
            case nodes.Compare():
                left, outcome = evaluate(node.expr), EMPTY
                for operand in node.ops:
                    right = evaluate(operand.expr)
                    is_key = operand.op in ("in", "notin") and "part" in right.sources
                    outcome |= left.compare_with(right.control_taint if is_key else right, node.lineno)
                    left = right
                return outcome
            case nodes.Not():
                return evaluate(node.node).control_taint
            case nodes.CondExpr():
                condition = evaluate(node.test).test_triggers
                sides = (self.visit(side, scope, branch | condition) for side in (node.expr1, node.expr2))
                return join_values(sides).guard_with(condition)
            case nodes.And() | nodes.Or():
                left = evaluate(node.left)
                return left | self.visit(node.right, scope, branch | left.test_triggers).guard_with(left.test_triggers)
            case nodes.Mul() | nodes.Mod() | nodes.Div() | nodes.FloorDiv() | nodes.Sub() | nodes.Pow():
                left, right = evaluate(node.left), evaluate(node.right)
                result = left.guard_with(right.triggers) | right.guard_with(left.triggers)
                size_test = evaluate_search(Taint((left | right).sources & {"size"}), WILDCARD, node.lineno)
                return result if isinstance(node, nodes.Sub) else result | size_test
            case nodes.Concat() | nodes.Add() if (joined := fold_string_constant(node)) is not None:
                return Taint(constants=frozenset((joined,)))
            case nodes.Concat():
                return join_values(map(evaluate, node.nodes)).as_text
            case nodes.List() | nodes.Tuple():
                items = map(evaluate, node.items)
                return join_values(item if "part" in item.sources else mark_fragments(item) for item in items)
            case nodes.Test():
                return evaluate_test(node.name, evaluate(node.node), join_values(map(evaluate, node.args)), node.lineno)
            case nodes.Filter():
                return self.visit_operation(node.name, evaluate(node.node), node, scope, branch)
            case nodes.Call():
                return self.visit_call(node, scope, branch)
        return join_values(map(evaluate, node.iter_child_nodes()))

    def visit_arguments(self, node: _Call, scope: Scope, branch: Branch) -> tuple[list[Taint], Scope]:
        starred = [arg for arg in (node.dyn_args, node.dyn_kwargs) if arg]
        kwargs = {str(arg.key): self.visit(arg.value, scope, branch) for arg in node.kwargs}
        return [self.visit(arg, scope, branch) for arg in (*node.args, *starred)], kwargs

    def visit_call(self, node: nodes.Call, scope: Scope, branch: Branch) -> Taint:
        target = node.node
        if isinstance(target, nodes.Getattr) and not self.entries.get(f"field {target.attr}", EMPTY).macros:
            if target.attr in _MUTATING_METHODS:
                inserted = self.visit_operation("list", EMPTY, node, scope, branch)
                self.mutate_target(target.node, inserted.guard_with(branch))
            return self.visit_operation(target.attr, self.visit(target.node, scope, branch), node, scope, branch)
        function, (args, kwargs) = self.visit(target, scope, branch), self.visit_arguments(node, scope, branch)
        match getattr(target, "name", None):
            case "strftime_now":
                return create_taint("date")
            case "dict":
                return join_values([*args, *(self.store_field(name, value) for name, value in kwargs.items())])
            case "namespace":
                for name, value in kwargs.items():
                    self.merge(f"field {name}", value.guard_with(branch))
                return join_values(args)
        if function.macros:
            outputs = (self.expand_macro(name, args, kwargs, branch) for name in function.macros)
            return function.control_taint | join_values(outputs)
        return join_values([function, *args, *kwargs.values()])

    def mutate_target(self, owner: nodes.Node, added: Taint) -> None:
        if isinstance(owner, nodes.Name):
            self.merge(owner.name, added)
        elif isinstance(owner, nodes.Getattr):
            self.merge(f"field {owner.attr}", added)
        elif isinstance(owner, nodes.Getitem):
            self.mutate_target(owner.node, added)

    def expand_macro(self, name: str, args: list[Taint], kwargs: Scope, branch: Branch) -> Taint:
        """Return a macro's output. A recursive call returns the previous pass's result, and feeds the next pass."""
        macro, outer = self.macros[name]
        names = [parameter.name for parameter in macro.args]
        bound = dict(zip(names, args, strict=False)) | kwargs
        if name in self.call_stack:
            for parameter, value in bound.items():
                self.merge(f"{name} {parameter}", value)
            return self.merge(name, EMPTY)
        defaults = zip(reversed(names), reversed(macro.defaults), strict=False)
        scope = outer | {"varargs": mark_fragments(join_values(args))}
        scope["kwargs"] = mark_fragments(join_values(kwargs.values()))
        bound = {parameter: self.visit(default, scope, branch) for parameter, default in defaults} | bound
        scope |= {arg: bound.get(arg, EMPTY) | self.entries.get(f"{name} {arg}", EMPTY) for arg in names}
        self.call_stack.append(name)
        output = self.visit_block(macro.body, scope, branch)
        self.call_stack.pop()
        return self.merge(name, output) if name in self.entries else output

    def visit_operation(self, name: str, subject: Taint, node: _Call, scope: Scope, branch: Branch) -> Taint:
        return evaluate_operation(self, name, subject, *self.visit_arguments(node, scope, branch), node.lineno)


def _get_callee_name(node: nodes.Node) -> str | None:
    target = node.node if isinstance(node, nodes.Call) else node
    return getattr(target, "name", None) or getattr(target, "attr", None)


def _is_raise_call(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Call) and _get_callee_name(node) == "raise_exception"


def _is_system_role_test(test: nodes.Node | None) -> bool:
    operands = test.find_all(nodes.Operand) if test else ()
    roles = {role.value for operand in operands if operand.op in ("eq", "in") for role in operand.find_all(nodes.Const)}
    return bool(roles & {"system", "developer"}) and "user" not in roles


def fold_string_constant(node: nodes.Node) -> str | None:
    """Return the string that `node` concatenates from literals, or None, so that splitting cannot hide a word."""
    if isinstance(node, nodes.Const):
        return node.value if isinstance(node.value, str) else None
    if not isinstance(node, nodes.Concat | nodes.Add):
        return None
    parts = [fold_string_constant(child) for child in node.iter_child_nodes()]
    return None if None in parts else "".join(filter(None, parts))
