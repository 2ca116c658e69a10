import Declarations

/-!
The gate's second half: telling a metaprogram by its elaborated type, whatever names it was written with.
A tactic, an elaborator or a macro has a type that is built, at some depth, from Lean's `Expr` or `Syntax`.
-/
open Lean

namespace Vouch.Metacode

def kinds : Array Name := #[`Lean.Expr, `Lean.Syntax]

/-- Whether `type` is built from one of `roots`. Of the imports only types of data are opened, and of the file all. -/
unsafe def isBuiltFrom (roots : Array Name) (env : Environment) (type : Expr) : Bool :=
  let constants := env.constants
  let next (name : Name) : Array Name := Id.run do
    let some info := constants.find? name | return #[]
    -- A default argument's tactic is part of many honest types.
    if name == `autoParam || (info.type.isConstOf `Lean.Syntax && info matches .defnInfo _) then return #[]
    let result := resultOf info.type
    match info with
    | .thmInfo _ => #[]
    | .ctorInfo _ => dependencies info
    | _ => if constants.map₂.contains name || (result.isSort && !result.isProp) then dependencies info else #[]
  (reachable (namedIn #[type]) next).any roots.contains

/-- Lean makes such a definition from a notation, a quoting macro or a default argument, which the gate has read. -/
def isGenerated (source : String) (name : Name) : Bool :=
  name.eraseMacroScopes.components.any fun part =>
    let word := lastPart part
    (word.startsWith "_aux" || word.startsWith "_auto") && !mentions source word

/-- A macro that only quotes names the file's constants and never uses one, except for a `match` that Lean reuses. -/
unsafe def computes (source : String) (env : Environment) (info : ConstantInfo) : Bool :=
  (namedIn (valuesOf info)).any fun name =>
    env.constants.map₂.contains name && !isGenerated source name && !Meta.isMatcherCore env name

/-- Whether a constant could be run as a metaprogram that the gate has not read. -/
unsafe def isUnread (roots : Array Name) (source : String) (env : Environment) (info : ConstantInfo) : Bool :=
  isBuiltFrom roots env info.type && (!isGenerated source info.name || computes source env info)

def refusal (name : Name) : Refusal := ⟨"metaprogram", s!"{name} has the type of a metaprogram"⟩

/-- Refuses a definition of `after` that `before` lacks, and that a tactic could be told to run. -/
unsafe def check (source : String) (before after : Environment) : Option Refusal :=
  let known := before.constants.map₂
  after.constants.map₂.foldl (init := none) fun found name info =>
    if found.isSome || known.contains name || info matches .thmInfo _ then found
    else if isUnread kinds source after info then some (refusal name) else none

end Vouch.Metacode
