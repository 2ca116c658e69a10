import Answers
import Native

/-! The audit. It sees a candidate's declarations as data, in a process where none of its code has run. -/
open Lean

namespace Vouch

abbrev AuditM := ExceptT Refusal IO

/-- What the user has asked for, beyond the defaults. -/
structure Rules where
  statementAxioms : Bool
  nativeDecide : Bool
  restatedAnswers : Bool
  literalAnswers : Bool
  deriving FromJson, BEq

structure Base where
  /-- The imports. -/
  env : Environment
  /-- Those of their constants that are known to rest on the standard axioms alone. -/
  clean : IO.Ref NameHashSet
  /-- Has the kernel add declarations to the imports. The flag says whether a kernel has checked them before. -/
  replay : Array Declaration → Bool → AuditM ConstMap

def refuseAxiom (name : Name) : Refusal := ⟨if name == ``sorryAx then "sorry" else "axiom", toString name⟩

def runByKernel : Array Name := #[`Lean.reduceBool, `Lean.reduceNat, `Lean.ofReduceBool, `Lean.ofReduceNat]

/-- Refuses what need not or must not reach the kernel: a target that rests on `sorry`, and code for it to run. -/
unsafe def screen (declarations : Array Declaration) (targets : Array Name) : AuditM Unit := do
  let mut unfinished : NameSet := NameSet.empty.insert ``sorryAx
  for declaration in declarations do
    let used := namedIn (termsOf declaration)
    if let some name := used.find? runByKernel.contains then throw (refuseAxiom name)
    if used.any unfinished.contains then unfinished := (namesOf declaration).foldl (·.insert ·) unfinished
  if targets.any unfinished.contains then throw (refuseAxiom ``sorryAx)

/--
The file's own constants that `roots` rest on, and `sorryAx` if they do on that. It refuses an import that rests on any
but the standard axioms. Every dependency is followed here: `collectAxioms` under-reports for imported inductive types.
-/
unsafe def support (base : Base) (constants : ConstMap) (roots : Array Name) : AuditM (Array ConstantInfo) := do
  let (imports, clean) := (base.env.constants, ← base.clean.get)
  let next (name : Name) := if clean.contains name then #[] else ((constants.find? name).map dependencies).getD #[]
  let near := reachable roots fun name => if imports.contains name then #[] else next name
  let isOwn (name : Name) := name == ``sorryAx || !imports.contains name
  let imported := (reachable (near.filter (!isOwn ·)) next).filter (!clean.contains ·)
  for name in imported do
    if constants.find? name matches some (.axiomInfo _) && !standardAxioms.contains name then throw (refuseAxiom name)
  base.clean.modify fun known => imported.foldl (·.insert ·) known
  (near.filter isOwn).mapM fun name => match constants.find? name with
    | some info => pure info
    | none => throw ⟨"kernel_error", s!"{name} is unknown"⟩

def isAxiom (info : ConstantInfo) : Bool := info matches .axiomInfo _

/-- Whether `word` is in `source`, other than within a longer name. -/
def isWritten (source word : String) : Bool :=
  let parts := (source.splitOn word).map (·.toList)
  (parts.zip (parts.drop 1)).any fun (before, after) => !before.getLast?.any isIdRest && !after.head?.any isIdRest

/-- Whether Lean made this name up, for a part of another declaration. -/
def isAuxiliary (source : String) (name : Name) : Bool :=
  let name := (privateToUserName? name).getD name
  let isNumbered := match (lastPart name).splitOn "_" with
    | [word, number] => ["match", "proof", "eq"].contains word && number.isNat
    | _ => false
  (name.isInternal || isNumbered) && !isWritten source (lastPart name)

/-- A statement, as the kernel has it. -/
structure Reference where
  constants : ConstMap
  targets : Array ConstantInfo
  answers : Array Name

/--
The targets are the theorems that the statement leaves to `sorry`, and with `definitions` its definitions too. Without
that, a definition has to be filled in if a target refers to it.
-/
unsafe def Reference.of (base : Base) (rules : Rules) (source : String) (definitions : Bool)
    (declarations : Array Declaration) : AuditM Reference := do
  screen declarations #[]
  let constants ← base.replay declarations true
  let ownValues (name : Name) := ((constants.map₂.find? name).map valuesOf).getD #[]
  let isOpen (info : ConstantInfo) :=
    let parts := reachable #[info.name] fun name => (namedIn (ownValues name)).filter (isAuxiliary source)
    parts.any fun name => (ownValues name).any (·.hasNonSyntheticSorry)
  let own := declarations.filterMap fun declaration => (namesOf declaration).head?.bind constants.find?
  let targets := own.filter fun info =>
    (info matches .thmInfo _ || (definitions && info matches .defnInfo _)) && !isAuxiliary source info.name && isOpen info
  if targets.isEmpty then throw ⟨"bad_statement", "it has no theorem whose proof is `sorry`, and no such definition"⟩
  let said ← support base constants (namedIn (targets.map (·.type)))
  if let some info := said.find? fun info => (valuesOf info).any (·.hasSyntheticSorry) then
    throw ⟨"bad_statement", s!"what it says rests on {info.name}, which needs bv_decide"⟩
  for info in targets ++ said.filter fun info => !(info matches .thmInfo _) do
    if info.type.hasSorry then throw ⟨"bad_statement", s!"the type of {info.name} has a `sorry` in it"⟩
    if isAxiom info && info.name != ``sorryAx && !rules.statementAxioms then
      throw ⟨"bad_statement", s!"what it says rests on its axiom {info.name}, which needs --allow statement_axioms"⟩
  return { constants, targets, answers := (said.filter Answers.isAnswer).map (·.name) }

/-- What an accepted proof rests on, beyond the standard axioms. -/
structure Assumed where
  axioms : Array Name := #[]
  /-- For each axiom of `native_decide`, in order, a definition that has yet to be run and give `true`. -/
  claims : Array Declaration := #[]

unsafe def checkAnswers (base : Base) (rules : Rules) (reference : Reference) (sides : Sides) : AuditM Unit := do
  for answer in reference.answers do
    let values := ((sides.candidate.find? answer).map valuesOf).getD #[]
    if rules.literalAnswers && !values.all (Answers.isLiteral base.env sides) then
      throw ⟨"restated_answer", s!"{answer} is not a literal"⟩
    unless rules.restatedAnswers do
      if let some why ← Answers.restatement base.env sides (reference.targets.map (·.type)) answer then
        throw ⟨"restated_answer", s!"{answer} is no answer: {why}"⟩

unsafe def audit (base : Base) (rules : Rules) (reference : Reference) (checked : Bool) (declarations : Array Declaration) :
    AuditM Assumed := do
  let names := reference.targets.map (·.name)
  screen declarations names
  let candidate ← base.replay declarations checked
  let sides : Sides := { imports := base.env.constants, reference := reference.constants, candidate }
  for target in reference.targets do
    let some found := candidate.find? target.name | throw ⟨"missing_target", s!"{target.name} is not declared, or is unsafe"⟩
    unless sides.agree (if target matches .thmInfo _ then sameType target found else sameConstant target.name target.name) do
      throw ⟨"statement_changed", s!"{target.name} does not say what the statement does"⟩
  let used := (← support base candidate names).filter isAxiom
  if used.any (·.name == ``sorryAx) then throw (refuseAxiom ``sorryAx)
  let isGiven (name : Name) := { sides with fillsHoles := false }.agree (sameConstant name name)
  let mut assumed : Assumed := {}
  for declaration in declarations do
    let some info := used.find? fun info => namesOf declaration == [info.name] | continue
    assumed := { assumed with axioms := assumed.axioms.push info.name }
    -- An axiom that speaks of a hole is never given, since filling the hole could make it false.
    if rules.statementAxioms && isGiven info.name then continue
    let some e := (Native.claimed info).filter fun _ => rules.nativeDecide | throw (refuseAxiom info.name)
    let claim := Declaration.defnDecl {
      name := info.name, levelParams := info.levelParams, type := mkConst ``Bool,
      value := Native.unfolded candidate isGiven e, hints := .opaque, safety := .safe }
    assumed := { assumed with claims := assumed.claims.push claim }
  checkAnswers base rules reference sides
  return assumed

end Vouch
