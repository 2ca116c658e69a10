import Declarations

/-!
`native_decide`, where it is allowed. The tactic states an axiom `e = true` after running `e`. Anyone can state such an
axiom under any name, so the audit has each `e` compiled from its kernel term and run again, where no candidate has run.
-/
open Lean

namespace Vouch.Native

def claimOf (e : Expr) : Expr := mkApp3 (mkConst ``Eq [.succ .zero]) (mkConst ``Bool) e (mkConst ``Bool.true)

/-- The `e` of an axiom `e = true`. -/
def claimed (info : ConstantInfo) : Option Expr :=
  (info.type.eq?.map (·.2.1)).filter fun e => info.type == claimOf e

/-- Older versions of the tactic have the kernel run a definition, through `ofReduceBool`. This turns that into an axiom. -/
unsafe def withAxioms (declarations : Array Declaration) : Array Declaration := Id.run do
  let isProbe : Declaration → Bool
    | .defnDecl d => d.type.isConstOf ``Bool
    | _ => false
  unless declarations.any isProbe do return declarations
  let axiomOf (name : Name) : Name := .num (.str name "_holds") 0  -- no source can write it
  let replace (value : Expr) := value.replace fun
    | .app (.app (.app (.const `Lean.ofReduceBool _) (.const name levels)) (.const ``Bool.true _)) _ =>
      some (mkConst (axiomOf name) levels)
    | _ => none
  let replaced : Array Declaration := declarations.map fun
    | .thmDecl d => .thmDecl { d with value := replace d.value }
    | .defnDecl d => .defnDecl { d with value := replace d.value }
    | other => other
  let used := namedIn (replaced.foldl (fun terms declaration => terms ++ termsOf declaration) #[])
  let mut all : Array Declaration := #[]
  for declaration in replaced do
    all := all.push declaration
    let .defnDecl d := declaration | continue
    if isProbe declaration && used.contains (axiomOf d.name) then
      let type := claimOf (mkConst d.name (d.levelParams.map .param))
      all := all.push (.axiomDecl { name := axiomOf d.name, levelParams := d.levelParams, type, isUnsafe := false })
  return all

/-- `e` with the candidate's own definitions unfolded, and its proofs left out. `isGiven` says which constants may stay. -/
partial def unfolded (candidate : ConstMap) (isGiven : Name → Bool) (e : Expr) : Expr := e.replace fun
  | .const name levels =>
    if isGiven name then none else
    let again (part : Expr) (params : List Name) := unfolded candidate isGiven (part.instantiateLevelParams params levels)
    match candidate.find? name with
    | some (.defnInfo d) => some (again d.value d.levelParams)
    | some (.thmInfo d) | some (.axiomInfo d) => some (.app (mkConst `lcProof) (again d.type d.levelParams))
    | _ => some (mkConst (.num name 0))  -- unknown to the statement, whatever it declares
  | _ => none

/-- Runs the values of `claims` in order, up to the first that is not `true`. A later one may rely on the earlier. -/
unsafe def evaluate (env : Environment) (claims : Array Declaration) : IO (Option Refusal) := do
  for claim in claims do
    let .defnDecl d := claim | continue
    let run : MetaM Bool := Meta.evalExpr Bool (mkConst ``Bool) d.value DefinitionSafety.unsafe
    match ← (runCore env run.run').toBaseIO with
    | .ok (true, _) => pure ()
    | .ok _ => return some ⟨"axiom", s!"{d.name} is false"⟩
    | .error _ => return some ⟨"axiom", s!"{d.name} cannot be evaluated from the statement and its imports"⟩
  return none

end Vouch.Native
