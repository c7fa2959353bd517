//! An upper bound on an expression's steps, from its shape alone. An evaluation cannot be interrupted.

use kube_cel::cel::{
    IdedExpr,
    common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue},
};

/// Of what a device has: 32 attributes, of 64 characters.
const READ: Size = Size { length: 64, mass: 64 };
/// Bytes or elements that are copied or compared in the time of one step.
const BULK: u64 = 16;

#[derive(Clone, Copy, Default)]
struct Size {
    length: u64,
    /// With all that its elements hold.
    mass: u64,
}

type Scope<'a> = Vec<(&'a str, Size)>;

pub fn steps(expression: &IdedExpr) -> u64 {
    weigh(expression, &mut Scope::new()).0
}

fn sum(all: impl IntoIterator<Item = u64>) -> u64 {
    all.into_iter().fold(0, u64::saturating_add)
}

/// Its steps, and its result.
fn weigh<'a>(expression: &'a IdedExpr, scope: &mut Scope<'a>) -> (u64, Size) {
    let flat = |length| Size { length, mass: length };
    let mut gather = |length: usize, parts: Vec<&'a IdedExpr>| {
        let (steps, sizes): (Vec<_>, Vec<_>) = parts.into_iter().map(|it| weigh(it, scope)).unzip();
        (sum(steps), Size { length: length as u64, mass: sum(sizes.iter().map(|it| it.mass.max(1))) })
    };
    let (steps, size) = match &expression.expr {
        Expr::Literal(LiteralValue::String(text)) => (0, flat(text.len() as u64)),
        Expr::Literal(LiteralValue::Bytes(bytes)) => (0, flat(bytes.len() as u64)),
        Expr::Literal(_) | Expr::Unspecified | Expr::Struct(_) => (0, flat(1)),
        Expr::Ident(name) => (0, scope.iter().rfind(|it| it.0 == name).map_or(READ, |it| it.1)),
        Expr::List(list) => gather(list.elements.len(), list.elements.iter().collect()),
        Expr::Map(map) => {
            let parts = map.entries.iter().flat_map(|it| match &it.expr {
                EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
                EntryExpr::StructField(field) => vec![&field.value],
            });
            gather(map.entries.len(), parts.collect())
        }
        Expr::Select(select) => {
            let (steps, whole) = weigh(&select.operand, scope);
            (steps, flat(whole.mass))
        }
        Expr::Call(call) => weigh_call(call, scope),
        Expr::Comprehension(all) => weigh_loop(all, scope),
    };
    (sum([steps, 1, size.mass / BULK]), size)
}

fn weigh_call<'a>(call: &'a CallExpr, scope: &mut Scope<'a>) -> (u64, Size) {
    let operands = call.target.as_deref().into_iter().chain(&call.args);
    let (steps, sizes): (Vec<_>, Vec<_>) = operands.map(|it| weigh(it, scope)).unzip();
    let (masses, steps) = (sizes.iter().map(|it| it.mass.max(1)), sum(steps));
    let (total, largest) = (sum(masses.clone()), masses.clone().max().unwrap_or(1));
    let product = masses.fold(1, u64::saturating_mul);
    let (work, mass) = match (call.func_name.as_str(), call.args.first().map(|it| &it.expr)) {
        ("_+_", _) => return (steps, Size { length: sum(sizes.iter().map(|it| it.length)), mass: total }),
        ("range", Some(Expr::Literal(LiteralValue::Int(count)))) => (0, count.unsigned_abs()),
        ("range", _) => (0, u64::MAX),
        ("replace" | "join" | "format", _) => (0, product),
        ("distinct" | "sort", _) => (total.saturating_mul(total), total),
        ("contains" | "equivalent" | "intersects" | "matches" | "find" | "findAll", _) => (product / BULK, largest),
        ("_==_" | "_!=_" | "_<_" | "_<=_" | "_>_" | "_>=_" | "_&&_" | "_||_" | "!_" | "@in" | "size", _) => (0, 1),
        _ => (0, largest),
    };
    (sum([steps, work / BULK]), Size { length: mass, mass })
}

fn weigh_loop<'a>(all: &'a ComprehensionExpr, scope: &mut Scope<'a>) -> (u64, Size) {
    let ((before, range), outer) = (weigh(&all.iter_range, scope), scope.len());
    let element = Size { length: range.mass, mass: range.mass };
    scope.extend([Some(&all.iter_var), all.iter_var2.as_ref()].into_iter().flatten().map(|it| (it.as_str(), element)));
    // The result so far counts for nothing, so a step's result is what it adds.
    scope.push((&all.accu_var, Size::default()));
    let ((test, _), (step, added)) = (weigh(&all.loop_cond, scope), weigh(&all.loop_step, scope));
    scope.truncate(outer);
    let size = Size { length: range.length, mass: range.length.saturating_mul(added.mass) };
    (sum([before, range.length.saturating_mul(sum([test, step]))]), size)
}
