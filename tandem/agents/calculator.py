"""An example of an agent: `--rollout.agent tandem.agents.calculator:solve`. Copy it to write your own."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction

from tandem.agents.talk import Talk, ToolCall

MAX_TURNS = 4
MAX_CHARACTERS = 200
OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


async def solve(talk: Talk) -> None:
    for _ in range(MAX_TURNS):
        turn = await talk.generate()
        if not turn.tool_calls:
            return
        for call in turn.tool_calls:
            talk.add("tool", call.error or calculate(call))


def calculate(call: ToolCall) -> str:
    """Runs a tool call. A bad call gets an error as its result, since raising would drop the whole sample."""
    expression = call.arguments.get("expression")
    if call.name != "calculator" or not isinstance(expression, str) or len(expression) > MAX_CHARACTERS:
        return 'The only tool is "calculator", which takes a short "expression".'
    try:
        value = _value(ast.parse(expression.strip(), mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.10g}"
    except (SyntaxError, ValueError, ArithmeticError, MemoryError):
        return "That can't be calculated. Use numbers, + - * / and brackets."


def _value(node: ast.expr) -> Fraction:
    """Evaluates arithmetic from its syntax tree, so the model's text is never run as Python."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError(node)
