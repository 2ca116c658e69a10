import Elaborate

/-! The audit. It sees a candidate's declarations as data, in a process where none of its code has run. -/
open Lean

namespace Vouch

abbrev AuditM := ExceptT Refusal IO

/-- The imports, and those of their constants that are known to rest on the standard axioms alone. -/
structure Base where
  env : Environment
  clean : IO.Ref NameHashSet

def Base.has (base : Base) (name : Name) : Bool := base.env.toKernelEnv.constants.map₁.contains name

def standardAxioms : Array Name := #[``propext, ``Classical.choice, ``Quot.sound]

def termsOf (declaration : Declaration) : Array Expr :=
  Id.run (declaration.foldExprM (fun terms e => pure (terms.push e)) #[])

/-- `declarations` added to the imports by the kernel, each within `heartbeats`, or without a limit for 0. -/
unsafe def replay (base : Base) (declarations : Array Declaration) (heartbeats : USize := 0) : AuditM Kernel.Environment := do
  -- The kernel runs compiled code for these two, so they must not reach it.
  let runsCode (name : Name) := name == `Lean.reduceBool || name == `Lean.reduceNat
  let mut env := base.env.toKernelEnv
  for declaration in declarations do
    if let some name := (namedIn (termsOf declaration)).find? runsCode then throw ⟨"axiom", toString name⟩
    match env.addDeclCore heartbeats 0 declaration none with
    | .ok next => env := next
    | .error (.unknownConstant _ name) => throw ⟨"kernel_error", s!"{name} is unknown or unsafe"⟩
    | .error (.other message) => throw ⟨"kernel_error", message⟩
    | .error _ => throw ⟨"kernel_error", s!"the kernel refuses {declaration.getTopLevelNames}"⟩
  return env

/-- Follows every dependency itself: `collectAxioms` under-reports for imported inductive types. -/
unsafe def checkAxioms (base : Base) (env : Kernel.Environment) (roots : Array Name) : AuditM Unit := do
  let mut (todo, seen) := (roots, ({} : NameHashSet))
  while let some name := todo.back? do
    todo := todo.pop
    if seen.contains name || (← base.clean.get).contains name then continue
    seen := seen.insert name
    let some info := env.find? name | throw ⟨"kernel_error", s!"{name} is unknown"⟩
    if info.isAxiom && !(standardAxioms.contains name && base.has name) then
      throw ⟨if name == ``sorryAx then "sorry" else "axiom", toString name⟩
    todo := todo ++ dependencies info
  base.clean.modify fun clean => Std.HashSet.fold (fun all name => if base.has name then all.insert name else all) clean seen

/-- Two files on the same imports. -/
structure Sides where
  base : Base
  reference : Kernel.Environment
  candidate : Kernel.Environment

/-- Pairs that are being compared, or were found the same. One difference ends the whole comparison. -/
structure Compared where
  names : Std.HashSet (Name × Name) := {}
  terms : Std.HashSet (Expr × Expr) := {}

abbrev CompareM := ReaderT Sides (StateM Compared)

/-- Whether `e` is a theorem applied to arguments, and so a proof. -/
partial def isProof (env : Kernel.Environment) : Expr → Bool
  | .app f _ | .lam _ _ f _ | .letE _ _ _ f _ => isProof env f
  | .const name _ => (env.find? name matches some (.thmInfo _))
  | _ => false

def byPosition (info : ConstantInfo) (e : Expr) : Expr :=
  e.instantiateLevelParams info.levelParams (info.levelParams.mapIdx fun place _ => .param (.num `u place))

mutual

/-- Whether two well-typed terms are written alike, but for proofs and the names of the files' own definitions. -/
partial def sameTerm (a b : Expr) : CompareM Bool := do
  if (← get).terms.contains (a, b) then return true
  modify fun seen => { seen with terms := seen.terms.insert (a, b) }
  match a, b with
  | .const m us, .const n vs => pure (us.isEqv vs Level.isEquiv) <&&> sameConstant m n
  | .app f x, .app g y => sameTerm f g <&&> sameValue x y
  | .lam _ s x _, .lam _ t y _ | .forallE _ s x _, .forallE _ t y _ => sameTerm s t <&&> sameTerm x y
  | .letE _ s v x _, .letE _ t w y _ => sameTerm s t <&&> sameValue v w <&&> sameTerm x y
  | .proj m i x, .proj n j y => pure (i == j) <&&> sameConstant m n <&&> sameTerm x y
  | .sort u, .sort v => return u.isEquiv v
  | .bvar _, _ | .lit _, _ => return a == b
  | _, _ => return false

/-- For terms whose types are known to be the same. If one is a proof so is the other, and all proofs are equal. -/
partial def sameValue (a b : Expr) : CompareM Bool := do
  let sides ← read
  pure (isProof sides.reference a || isProof sides.candidate b) <||> sameTerm a b

/-- Definitions are compared by what they say, since helpers shift the names that Lean makes up. -/
partial def sameConstant (m n : Name) : CompareM Bool := do
  let sides ← read
  if sides.base.has m || sides.base.has n then return m == n
  if (← get).names.contains (m, n) then return true
  modify fun seen => { seen with names := seen.names.insert (m, n) }
  let (some a, some b) := (sides.reference.find? m, sides.candidate.find? n) | return false
  let allSame (ms ns : List Name) := pure (ms == ns) <&&> ms.allM fun name => sameConstant name name
  sameType a b <&&> match a, b with
    | .thmInfo _, .thmInfo _ => pure true
    | .defnInfo x, .defnInfo y => sameValue (byPosition a x.value) (byPosition b y.value)
    | .opaqueInfo x, .opaqueInfo y => pure (m == n) <&&> sameValue (byPosition a x.value) (byPosition b y.value)
    | .inductInfo x, .inductInfo y =>
      pure (m == n && x.numParams == y.numParams) <&&> allSame x.all y.all <&&> allSame x.ctors y.ctors
    | .ctorInfo x, .ctorInfo y => pure (m == n) <&&> sameConstant x.induct y.induct
    | .recInfo x, .recInfo y => pure (m == n) <&&> allSame x.all y.all
    | _, _ => pure false

partial def sameType (a b : ConstantInfo) : CompareM Bool :=
  pure (a.levelParams.length == b.levelParams.length) <&&> sameTerm (byPosition a a.type) (byPosition b b.type)

end

structure Reference where
  env : Kernel.Environment
  targets : Array ConstantInfo

/-- The targets are the theorems that the statement leaves to `sorry`. -/
unsafe def Reference.of (base : Base) (declarations : Array Declaration) : AuditM Reference := do
  let env ← replay base declarations
  let targets := declarations.filterMap fun
    | .thmDecl d => if d.value.hasSorry && !(privateToUserName d.name).isInternal then some (.thmInfo d) else none
    | _ => none
  if targets.isEmpty then throw ⟨"missing_target", "it has no theorem whose proof is `sorry`"⟩
  checkAxioms base env (namedIn (targets.map ConstantInfo.type))
  return { env, targets }

unsafe def audit (base : Base) (reference : Reference) (heartbeats : USize) (declarations : Array Declaration) : AuditM Unit := do
  let env ← replay base declarations heartbeats
  for target in reference.targets do
    let some found := env.find? target.name | throw ⟨"missing_target", s!"{target.name} is not declared, or is unsafe"⟩
    unless (sameType target found |>.run ⟨base, reference.env, env⟩ |>.run' {}).run do
      throw ⟨"statement_changed", s!"{target.name} does not say what the statement does"⟩
  checkAxioms base env (reference.targets.map (·.name))

end Vouch
