import Declarations

/-! Whether a candidate's constant says what the statement's does. -/
open Lean

namespace Vouch

/-- Two files on the same imports. -/
structure Sides where
  imports : ConstMap
  reference : ConstMap
  candidate : ConstMap
  /-- Whether a `sorry` of the reference stands for whatever the candidate has in its place. -/
  fillsHoles : Bool := true

/-- Pairs that are being compared, or were found the same. One difference ends the whole comparison. -/
structure Compared where
  names : PersistentHashSet (Name × Name) := {}
  terms : PersistentHashSet (Nat × Expr × Expr) := {}
  scopes : Nat := 0

/-- The types of the reference's bound variables, the innermost first, and a number that no other scope has. -/
structure Scope where
  types : List Expr := []
  number : Nat := 0

abbrev CompareM := ReaderT Sides (StateM Compared)

def typeOfHead (constants : ConstMap) (types : List Expr) : Expr → Option (Expr × List Expr)
  | .const name _ => (constants.find? name).map fun info => (info.type, [])
  | .bvar index => types[index]?.map fun type => (type, types.drop (index + 1))
  | _ => none

/-- Whether the type `e` is plainly a proposition. As a type, it has all the arguments that its head takes. -/
def isProposition (constants : ConstMap) (types : List Expr) : Expr → Bool
  | .forallE _ type body _ => isProposition constants (type :: types) body
  | e => (typeOfHead constants types e.getAppFn).any fun (type, _) => (resultOf type).isProp

/-- Whether `e` is plainly a proof: a theorem, a hypothesis or a proposition's constructor, applied to arguments. -/
def isProof (constants : ConstMap) (types : List Expr) : Expr → Bool
  | .app f _ => isProof constants types f
  | .lam _ type body _ | .letE _ type _ body _ => isProof constants (type :: types) body
  | e => (typeOfHead constants types e).any fun (type, outer) => isProposition constants outer type

/-- Whether `e` is `sorry` and nothing else, but for the arguments that it takes. -/
def isHole : Expr → Bool
  | .lam _ _ body _ | .app body _ => isHole body
  | e => e.isConstOf ``sorryAx

def byPosition (info : ConstantInfo) (e : Expr) : Expr :=
  e.instantiateLevelParams info.levelParams ((List.range info.levelParams.length).map fun place => .param (.num `u place))

def Scope.push (scope : Scope) (type : Expr) : CompareM Scope :=
  modifyGet fun seen => (⟨type :: scope.types, seen.scopes + 1⟩, { seen with scopes := seen.scopes + 1 })

mutual

/-- Whether two well-typed terms are written alike, but for proofs and the names of the files' own definitions. -/
partial def sameTerm (scope : Scope) (a b : Expr) : CompareM Bool := do
  let pair := (if a.hasLooseBVars then scope.number else 0, a, b)
  if (← get).terms.contains pair || ((← read).fillsHoles && isHole a) then return true
  modify fun seen => { seen with terms := seen.terms.insert pair }
  let within (type x y : Expr) : CompareM Bool := do sameTerm (← scope.push type) x y
  match a, b with
  | .const m us, .const n vs => pure (us.isEqv vs Level.isEquiv) <&&> sameConstant m n
  | .app f x, .app g y => sameTerm scope f g <&&> sameValue scope x y
  | .lam _ s x _, .lam _ t y _ | .forallE _ s x _, .forallE _ t y _ => sameTerm scope s t <&&> within s x y
  | .letE _ s v x _, .letE _ t w y _ => sameTerm scope s t <&&> sameValue scope v w <&&> within s x y
  | .proj m i x, .proj n j y => pure (i == j) <&&> sameConstant m n <&&> sameTerm scope x y
  | .sort u, .sort v => return u.isEquiv v
  | .bvar _, _ | .lit _, _ => return a == b
  | _, _ => return false

/-- For terms whose types are known to be the same. If one is a proof so is the other, and all proofs are equal. -/
partial def sameValue (scope : Scope) (a b : Expr) : CompareM Bool := do
  let sides ← read
  pure (isProof sides.reference scope.types a || isProof sides.candidate [] b) <||> sameTerm scope a b

/-- Definitions are compared by what they say, since helpers shift the names that Lean makes up. -/
partial def sameConstant (m n : Name) : CompareM Bool := do
  let sides ← read
  if sides.imports.contains m || sides.imports.contains n then return m == n
  if (← get).names.contains (m, n) then return true
  modify fun seen => { seen with names := seen.names.insert (m, n) }
  let (some a, some b) := (sides.reference.find? m, sides.candidate.find? n) | return false
  let allSame (ms ns : List Name) : CompareM Bool := pure (ms == ns) <&&> ms.allM fun name => sameConstant name name
  let sameValues (x y : Expr) := sameValue {} (byPosition a x) (byPosition b y)
  sameType a b <&&> match a, b with
    | .thmInfo _, .thmInfo _ => pure true
    -- A definition with a hole keeps its name, so that the hole is filled in the same way wherever it is used.
    | .defnInfo x, .defnInfo y => pure (m == n || !x.value.hasSorry) <&&> sameValues x.value y.value
    | .defnInfo x, .thmInfo y => sameValues x.value y.value
    | .opaqueInfo x, .opaqueInfo y => pure (m == n) <&&> sameValues x.value y.value
    | .axiomInfo _, .axiomInfo _ => pure (m == n)
    | .inductInfo x, .inductInfo y =>
      pure (m == n && x.numParams == y.numParams) <&&> allSame x.all y.all <&&> allSame x.ctors y.ctors
    | .ctorInfo x, .ctorInfo y => pure (m == n) <&&> sameConstant x.induct y.induct
    | .recInfo x, .recInfo y => pure (m == n) <&&> allSame x.all y.all
    | _, _ => pure false

partial def sameType (a b : ConstantInfo) : CompareM Bool :=
  pure (a.levelParams.length == b.levelParams.length) <&&> sameTerm {} (byPosition a a.type) (byPosition b b.type)

end

def Sides.agree (sides : Sides) (comparison : CompareM Bool) : Bool := Id.run ((comparison.run sides).run' {})

end Vouch
