import Compare

/-! Whether what fills an answer hole is an answer, or only the question again. -/
open Lean

namespace Vouch.Answers

/-- A definition left to `sorry` is an answer if it is an `abbrev`, or is named as PutnamBench names them. -/
def isAnswer : ConstantInfo → Bool
  | .defnInfo d => isHole d.value && (d.hints matches .abbrev || (lastPart d.name).endsWith "_solution")
  | _ => false

def literalParts : Array Name := #[
  `OfNat.ofNat, `OfScientific.ofScientific, `Neg.neg, `HDiv.hDiv, `True, `False, `Insert.insert, `Singleton.singleton,
  `EmptyCollection.emptyCollection, `List.toArray, `Char.ofNat]

/-- Whether `e` is made of numerals, fractions, truth values, constructors and listed sets alone, of the statement's types. -/
def isLiteral (imports : Environment) (sides : Sides) (e : Expr) : Bool :=
  let isAllowed (name : Name) := literalParts.contains name || (sides.candidate.find? name).any fun info =>
    let result := resultOf info.type
    let isInstance := result.getAppFn.constName?.any (isClass imports)
    let isData := info matches .ctorInfo _ || (info matches .inductInfo _ && !result.isProp)
    info matches .thmInfo _ || (isData && sides.agree (sameConstant name name)) ||
      (imports.contains name && (isInstance || (result.isSort && !result.isProp)))
  let computes : Expr → Bool
    | .const name _ => !isAllowed name
    | .lam .. | .forallE .. | .letE .. | .proj .. => true
    | _ => false
  (e.find? computes).isNone

/-- `e` with all its bound variables alike, so that it can be found under other binders. -/
def shapeOf (e : Expr) : Expr := e.replace fun part => if part.isBVar then some (.bvar 0) else none

def accessors : Array Name := #[`Membership.mem, `Prod.fst, `Prod.snd, `Nat.cast, `Int.cast]

/-- Whether `e` is the answer itself, one of its values or parts, or membership in it. -/
partial def stands (answer : Name) (e : Expr) : Bool :=
  e.isAppOf answer || (accessors.any e.isAppOf && e.getAppArgs.any (stands answer))

/-- What `claim` asks for: each side that it equates with the answer, and each set, sum or integral that it builds. -/
def questionsIn (answer : Name) (claim : Expr) : IO (Array Expr) := do
  let found ← IO.mkRef (#[] : Array Expr)
  claim.forEach (ω := IO.RealWorld) (m := IO) fun e => do
    if let some (left, right) := e.eq?.map (·.2) <|> e.iff? then
      for (side, other) in [(left, right), (right, left)] do
        -- An answer cannot repeat what speaks of variables that it is not given.
        let isInReach := (List.range other.looseBVarRange).all fun index => !other.hasLooseBVar index || side.hasLooseBVar index
        if stands answer side && isInReach then found.modify (·.push other)
    if let .app _ (.lam _ _ body _) := e then
      if body.hasLooseBVar 0 && body.isApp then found.modify (·.push e)
  found.get

def choices : Array Name := #[
  `Classical.choice, `Classical.choose, `Classical.epsilon, `Classical.indefiniteDescription, `Exists.choose, `Nat.find,
  `Classical.ofNonempty, `Classical.arbitrary, `Nonempty.some]

/-- Why the candidate's `answer` only restates one of `claims`, if it does. -/
unsafe def restatement (imports : Environment) (sides : Sides) (claims : Array Expr) (answer : Name) : IO (Option String) := do
  let ownValues (name : Name) : Array Expr := match sides.candidate.map₂.find? name with
    | some (.defnInfo d) => if name == answer || !sides.reference.contains name then #[d.value] else #[]
    | some (.inductInfo d) =>
      if sides.reference.contains name then #[] else ((d.ctors.filterMap sides.candidate.find?).map (·.type)).toArray
    | _ => #[]
  let used := reachable #[answer] fun name => namedIn (ownValues name)
  if let some name := used.find? choices.contains then return some s!"it is picked by {name}"
  let values := used.foldl (fun all name => all ++ (ownValues name).map shapeOf) #[]
  for claim in claims do
    for question in ← questionsIn answer claim do
      if question.isBVar || (namedIn #[question]).contains answer || isLiteral imports { sides with candidate := sides.reference } question then continue
      -- `P n` is restated by `P` alone.
      let isOwn := question.getAppFn.constName?.any fun name => !imports.contains name
      let shape := if isOwn && question.getAppArgs.all (·.isBVar) then question.getAppFn else shapeOf question
      if values.any fun value => (value.find? (· == shape)).isSome then return some "it repeats the question"
  return none

end Vouch.Answers
