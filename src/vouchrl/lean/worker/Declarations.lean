import Job

/-! What a file declared, and what each declaration uses. -/
open Lean

namespace Vouch

def standardAxioms : Array Name := #[``propext, ``Classical.choice, ``Quot.sound]

/-- Every constant that `terms` name. `Expr.getUsedConstants` leaves out the structure of a projection. -/
unsafe def namedIn (terms : Array Expr) : Array Name := Id.run do
  let mut (waiting, seen, names) := (terms, (mkPtrSet : PtrSet Expr), (#[] : Array Name))
  while !waiting.isEmpty do
    let e := waiting[waiting.size - 1]!
    waiting := waiting.pop
    if seen.contains e then continue
    seen := seen.insert e
    match e with
    | .const name _ => names := names.push name
    | .proj name _ inner => (names, waiting) := (names.push name, waiting.push inner)
    | .app a b | .lam _ a b _ | .forallE _ a b _ => waiting := (waiting.push a).push b
    | .letE _ a b c _ => waiting := ((waiting.push a).push b).push c
    | .mdata _ inner => waiting := waiting.push inner
    | _ => pure ()
  return names

/-- Its value, if it has one, even if that is a proof or opaque. -/
def valuesOf : ConstantInfo → Array Expr
  | .defnInfo d | .thmInfo d | .opaqueInfo d => #[d.value]
  | _ => #[]

/-- What a constant rests on. An inductive type rests on its constructors, and they on it. -/
unsafe def dependencies (info : ConstantInfo) : Array Name :=
  let related : List Name := match info with
    | .inductInfo type => type.ctors ++ type.all
    | .ctorInfo ctor => [ctor.induct]
    | .recInfo recursor => recursor.all
    | _ => []
  namedIn (#[info.type] ++ valuesOf info) ++ related.toArray

/-- The names that can be reached from `roots`, where `next` gives those that one leads to. -/
def reachable (roots : Array Name) (next : Name → Array Name) : Array Name := Id.run do
  let mut (waiting, seen, found) := (roots, ({} : NameHashSet), (#[] : Array Name))
  while !waiting.isEmpty do
    let name := waiting[waiting.size - 1]!
    waiting := waiting.pop
    unless seen.contains name do
      (seen, found, waiting) := (seen.insert name, found.push name, waiting ++ next name)
  return found

/-- What a function type gives in the end. -/
def resultOf : Expr → Expr
  | .forallE _ _ body _ | .mdata _ body => resultOf body
  | e => e

def termsOf (declaration : Declaration) : Array Expr :=
  Id.run (declaration.foldExprM (fun terms e => pure (terms.push e)) #[])

def namesOf : Declaration → List Name
  | .axiomDecl d | .thmDecl d | .defnDecl d | .opaqueDecl d => [d.name]
  | .inductDecl _ _ types _ => types.map (·.name)
  | _ => []

def asDeclaration (constants : ConstMap) : ConstantInfo → Option Declaration
  | .axiomInfo d => some (.axiomDecl d)
  | .thmInfo d => some (.thmDecl d)
  | .defnInfo d => some (.defnDecl d)
  | .opaqueInfo d => some (.opaqueDecl d)
  | .inductInfo d => do
    let types ← d.all.mapM fun name => do
      let .inductInfo type ← constants.find? name | none
      let ctors ← type.ctors.mapM fun ctor => (constants.find? ctor).map fun info => Constructor.mk ctor info.type
      some (InductiveType.mk name type.type ctors)
    some (.inductDecl d.levelParams d.numParams types false)
  | _ => none

/-- The new declarations that the kernel can check, each after those that it uses. Unsafe ones are left out. -/
unsafe def newDeclarations (constants : ConstMap) : Array Declaration :=
  let fresh := constants.map₂
  let rec visit (name : Name) : StateM (NameSet × Array Declaration) Unit := do
    let some info := fresh.find? name | return
    if (← get).1.contains name || info.isUnsafe || info.isPartial then return
    let block := if let .inductInfo type := info then type.all else [name]
    if let .ctorInfo ctor := info then visit ctor.induct
    modify fun (seen, done) => (block.foldl (·.insert ·) seen, done)
    for member in block do
      for used in ((fresh.find? member).map dependencies).getD #[] do visit used
    modify fun (seen, done) => (seen, done ++ (asDeclaration constants info).toArray)
  let names := fresh.foldl (fun all name _ => all.push name) (#[] : Array Name)
  ((names.forM visit).run ({}, #[])).2.2

end Vouch
